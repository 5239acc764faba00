"""Starts a run in a folder, or takes one up again. Everything is checked before anything is written."""

import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fusedrnn.lm import checkpoint, corpus
from fusedrnn.lm.checkpoint import CHECKPOINT, METRICS, Run
from fusedrnn.lm.settings import Settings, UserError, flag
from fusedrnn.lm.training import Trainer
from fusedrnn.lm.workers import Workers
from fusedrnn.runtime.files import remove_leftovers

_FREE_TO_CHANGE = ("epochs", "data", "encoding")  # the text itself is compared


def prepare(folder: Path, given: Mapping[str, Any], resume: bool, overwrite: bool, workers: Workers) -> Trainer:
    """`given` are the settings that the user named. A resumed run takes the others from its checkpoint."""
    if resume and overwrite:
        raise UserError("give --resume or --overwrite, not both")
    exists = (folder / CHECKPOINT).exists()
    old = checkpoint.read_run(folder) if exists and not overwrite else None
    if old and old.begun and not resume:
        raise UserError(f"{folder} already holds a run: give --resume, --overwrite or another --output")
    if (folder / METRICS).exists() and not (exists or overwrite):
        raise UserError(f"{folder} already has a {METRICS}: give --overwrite or another --output")

    old = old if resume else None
    settings = _resumed(old.settings, given, folder) if old else Settings(**given)
    text = corpus.load(settings)
    if old and (old.text_digest, old.vocabulary) != (text.digest(), text.vocabulary):
        raise UserError(f"the text is not the one that the run in {folder} was trained on")

    run = replace(old, settings=settings) if old else Run(settings, text.vocabulary, text.digest())
    trainer = Trainer(run, text, workers, folder if old and old.begun else None)
    workers.total(0)  # all have looked at the folder before it changes
    if workers.rank == 0:
        _claim(folder)
    trainer.save(folder)  # from here on, --resume finds this run and no earlier one
    return trainer


def _resumed(old: Settings, given: Mapping[str, Any], folder: Path) -> Settings:
    def effective(settings: Settings) -> dict[str, Any]:
        return asdict(settings) | {"learning_rate": settings.step_size, "buckets": sorted(set(settings.buckets))}

    same_file = given.get("data", old.data) == old.data
    new = replace(old if same_file else replace(old, encoding=None), **given)
    before, after = effective(old), effective(new)
    for name in given:
        if name not in _FREE_TO_CHANGE and before[name] != after[name]:
            raise UserError(f"{flag(name)} was {before[name]} in the run in {folder}, and cannot become {after[name]}")
    return new


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"--output must be a folder that can be written, but {folder}: {error.strerror}") from None
    for name in (CHECKPOINT, METRICS):
        remove_leftovers(folder / name)
