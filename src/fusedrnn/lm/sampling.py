"""New sentences from a trained model."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

from fusedrnn.lm import checkpoint, text
from fusedrnn.lm.corpus import END_ID, UNKNOWN_ID, encode
from fusedrnn.lm.settings import UserError


def sample(path: Path, prompt: str, count: int, temperature: float, seed: int) -> Iterator[str]:
    """Yields sentences that continue the prompt with known words. Temperature 0 always takes the likeliest word."""
    if not 0 <= temperature < math.inf:
        raise UserError(f"--temperature must be at least 0, got {temperature}")
    run = checkpoint.read_run(path)
    model, generator = checkpoint.read_model(path, run).eval(), torch.Generator().manual_seed(seed)
    opening = [word for line in text.sentences(prompt, "lines") for word in line]
    first_inputs = torch.tensor([END_ID, *encode([opening], run.vocabulary)[0][:-1].tolist()])

    for _ in range(count):
        words, inputs, state = list(opening), first_inputs, None
        for _ in range(max(run.settings.buckets)):
            with torch.no_grad():
                logits, state = model.next_word(inputs, state)
            if not logits.isfinite().all():
                raise UserError(f"the model in {path} gives values that are not finite")
            logits[[UNKNOWN_ID] if words else [UNKNOWN_ID, END_ID]] = -math.inf
            odds = ((logits.double() - logits.max()) / max(temperature, 1e-30)).exp()
            inputs = torch.multinomial(odds, 1, generator=generator)
            if (number := int(inputs)) == END_ID:
                break
            words.append(run.vocabulary[number])
        yield " ".join(words)
