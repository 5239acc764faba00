"""Batches of sentences from the same bucket, so that little of each is padding."""

from collections.abc import Sequence

import numpy as np
import torch

from fusedrnn.lm.corpus import END_ID, Sentence

PADDING = -1  # as a target


def batches(
    sentences: Sequence[Sentence], buckets: Sequence[int], size: int, shuffler: np.random.Generator | None = None
) -> list[list[Sentence]]:
    """Puts every sentence in one batch. A bucket's last batch may be smaller."""
    order = shuffler.permutation(len(sentences)) if shuffler else np.arange(len(sentences))
    bucket_of = np.searchsorted(sorted(buckets), [len(sentences[index]) for index in order])
    members = (order[bucket_of == bucket] for bucket in np.unique(bucket_of))
    groups = [indices[start : start + size] for indices in members for start in range(0, len(indices), size)]
    if shuffler:
        groups = [groups[index] for index in shuffler.permutation(len(groups))]
    return [[sentences[index] for index in group] for group in groups]


def tensors(batch: Sequence[Sentence], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns inputs and targets, (T, N), padded to the longest sentence. An empty batch is one step of padding."""
    targets = np.full((max(map(len, batch), default=1), len(batch) or 1), PADDING, np.int64)
    for column, sentence in enumerate(batch):
        targets[: len(sentence), column] = sentence
    inputs = np.full_like(targets, END_ID)
    inputs[1:] = np.where(targets[:-1] == PADDING, END_ID, targets[:-1])
    return torch.from_numpy(inputs).to(device), torch.from_numpy(targets).to(device)
