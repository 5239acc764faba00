"""The training loop.

The order of the batches follows from the seed and the epoch, and a step's dropout from its place in that order.
So a checkpoint needs no generator's state, and a resumed run has the same bits as an unbroken one.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fusedrnn.lm import checkpoint
from fusedrnn.lm.batches import batches, tensors
from fusedrnn.lm.checkpoint import Epoch, Position, Run
from fusedrnn.lm.corpus import Corpus, Sentence
from fusedrnn.lm.model import LanguageModel
from fusedrnn.lm.settings import UserError
from fusedrnn.lm.workers import Workers


class Trainer:
    def __init__(self, run: Run, corpus: Corpus, workers: Workers, resume_from: Path | None = None) -> None:
        self.run, self.corpus, self.workers, settings = run, corpus, workers, run.settings
        torch.manual_seed(settings.seed)
        model = checkpoint.read_model(resume_from, run) if resume_from else LanguageModel(settings, len(run.vocabulary))
        self.model = model.to(workers.device)
        self._synchronised = workers.synchronised(self.model)
        kind = torch.optim.Adam if settings.optimiser == "adam" else torch.optim.SGD
        self._optimiser = kind(self.model.parameters(), lr=settings.step_size, fused=True)
        if resume_from:
            checkpoint.read_optimiser(resume_from, self.model, self._optimiser)

    def epochs(self, folder: Path, save_every: float, progress: Callable[[int, int, int], None]) -> Iterator[Epoch]:
        """Yields each epoch once it is saved. `progress` is told the epoch, the batches done, and their total."""
        run, settings, saved_at = self.run, self.run.settings, time.monotonic()
        while (epoch := len(run.history) + 1) <= settings.epochs:
            shuffler, position = np.random.default_rng([settings.seed, epoch]), run.position
            order = batches(self.corpus.train, settings.buckets, settings.batch_size, shuffler)
            if position.batches > len(order):
                raise UserError(f"the checkpoint is damaged: it has done {position.batches} batches of {len(order)}")
            self.model.train()
            for index in range(position.batches, len(order)):
                progress(epoch, index, len(order))
                start = time.perf_counter()
                seeds = np.random.SeedSequence([settings.seed, epoch, index, self.workers.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                position.loss += self.step(order[index])
                position.batches += 1
                position.seconds += time.perf_counter() - start
                if time.monotonic() - saved_at >= save_every:
                    saved_at = self.save(folder)

            tokens, valid = _tokens(self.corpus.train), self.perplexity(self.corpus.valid)
            train = _perplexity(position.loss, tokens)
            run.history.append(Epoch(epoch, train, valid, tokens / position.seconds, position.seconds))
            run.position = Position()
            saved_at = self.save(folder)
            yield run.history[-1]

    def step(self, batch: Sequence[Sentence]) -> float:
        """Each worker takes its share of the batch. Returns the whole batch's summed loss."""
        workers, clip = self.workers, self.run.settings.clip
        self._optimiser.zero_grad()
        loss = self._synchronised(*tensors(batch[workers.rank :: workers.size], workers.device))
        (loss * (workers.size / _tokens(batch))).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip or math.inf)
        total = workers.total(loss.item())
        if not math.isfinite(total + norm.item()):
            raise UserError("training diverged, and the loss or its gradient is not finite: lower --learning-rate")
        self._optimiser.step()
        return total

    def perplexity(self, sentences: Sequence[Sentence]) -> float:
        settings, workers = self.run.settings, self.workers
        own = batches(sentences, settings.buckets, settings.batch_size)[workers.rank :: workers.size]
        self.model.eval()
        with torch.no_grad():
            loss = sum(self.model(*tensors(batch, workers.device)).item() for batch in own)
        return _perplexity(workers.total(loss), _tokens(sentences))

    def save(self, folder: Path) -> float:
        """Returns the monotonic time at which it finished."""
        if self.workers.rank == 0:
            checkpoint.save(folder, self.run, self.model, self._optimiser)
        return time.monotonic()


def _tokens(sentences: Sequence[Sentence]) -> int:
    return sum(map(len, sentences))


def _perplexity(loss: float, tokens: int) -> float:
    return math.inf if loss / tokens > 700 else math.exp(loss / tokens)
