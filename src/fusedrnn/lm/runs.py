"""Starts a run in a folder, or takes one up again. Everything is checked before anything is written."""

import glob
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusedrnn.lm import checkpoint, corpus
from fusedrnn.lm.checkpoint import CHECKPOINT, Run
from fusedrnn.lm.settings import Settings, UserError, flag
from fusedrnn.lm.training import Trainer
from fusedrnn.lm.workers import Workers

_FREE_TO_CHANGE = ("epochs", "data", "encoding")  # the text itself is compared


def prepare(folder: Path, given: Mapping[str, Any], resume: bool, overwrite: bool, workers: Workers) -> Trainer:
    """`given` are the settings that the user named. A resumed run takes the others from its checkpoint."""
    if resume and overwrite:
        raise UserError("give --resume or --overwrite, not both")
    exists = (folder / CHECKPOINT).exists()
    if exists and not (resume or overwrite):
        raise UserError(f"{folder} already holds a run: give --resume, --overwrite or another --output")

    old = checkpoint.read_run(folder) if exists and resume else None
    settings = replace(old.settings if old else Settings(), **given)
    for name, value in given.items():
        if old and name not in _FREE_TO_CHANGE and value != (before := getattr(old.settings, name)):
            raise UserError(f"{flag(name)} was {before} in the run in {folder}, and cannot change to {value}")
    text = corpus.load(settings)
    if old and (old.text_digest, old.vocabulary) != (text.digest(), text.vocabulary):
        raise UserError(f"the text is not the one that the run in {folder} was trained on")

    run = replace(old, settings=settings) if old else Run(settings, text.vocabulary, text.digest())
    trainer = Trainer(run, text, workers, folder if old else None)
    if workers.rank == 0:
        _claim(folder)
        if old:
            checkpoint.save_metrics(folder, run)  # a kill may have come between the two files
    return trainer


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"--output must be a folder that can be written, but {folder}: {error.strerror}") from None
    for leftover in glob.glob(f"{CHECKPOINT}.{'[0-9a-f]' * 16}.tmp", root_dir=folder):
        os.remove(folder / leftover)
