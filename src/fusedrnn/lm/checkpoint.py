"""A run's folder: one checkpoint that holds everything, and its figures again as a table."""

import csv
import io
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from fusedrnn.lm.model import LanguageModel
from fusedrnn.lm.settings import Settings, UserError
from fusedrnn.runtime.files import write_atomically

CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.csv"
_FORMAT, _VERSION = "fusedrnn language model", 1
_LARGEST_FIGURE = 1e30


class Epoch(NamedTuple):
    epoch: int
    train_perplexity: float
    valid_perplexity: float
    tokens_per_second: float
    seconds: float  # of training, without validation


@dataclass
class Position:
    """How far the unfinished epoch has got."""

    batches: int = 0
    loss: float = 0
    seconds: float = 0


@dataclass
class Run:
    settings: Settings
    vocabulary: list[str]
    text_digest: str
    history: list[Epoch] = field(default_factory=list)
    position: Position = field(default_factory=Position)

    @property
    def begun(self) -> bool:
        return bool(self.history or self.position.batches)


def save(folder: Path, run: Run, model: LanguageModel, optimiser: torch.optim.Optimizer) -> None:
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"optimiser.{name}.{key}": value for key, value in optimiser.state.get(parameter, {}).items()}
    metadata = {"format": _FORMAT, "version": str(_VERSION), "run": json.dumps(asdict(run))}
    # Copies, since on a GPU the recurrent weights are views of one buffer.
    own = {name: tensor if tensor.is_cpu else tensor.cpu() for name, tensor in tensors.items()}
    write_atomically(folder / CHECKPOINT, safetensors.torch.save(own, metadata))

    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([Epoch._fields, *run.history])
    write_atomically(folder / METRICS, table.getvalue().encode())


def locate(path: Path) -> Path:
    return path / CHECKPOINT if path.is_dir() else path


def read_run(path: Path) -> Run:
    """`path` is a checkpoint, or its folder."""
    with _opened(path) as file:
        stored = _typed("its run", json.loads(file.metadata()["run"]), dict)
        named = _typed("its settings", stored["settings"], dict)
        settings = Settings(**named | {"buckets": tuple(_typed("its buckets", named["buckets"], list))})
        history = [_epoch(number, row) for number, row in enumerate(_typed("its history", stored["history"], list), 1)]
        words = [_typed("each word", word, str) for word in _typed("its vocabulary", stored["vocabulary"], list)]
        if not 3 <= len(words) <= settings.vocabulary:
            raise ValueError(f"its vocabulary must have from 3 to {settings.vocabulary} words, got {len(words)}")
        position = _position(_typed("its position", stored["position"], dict))
        return Run(settings, words, _typed("its text_digest", stored["text_digest"], str), history, position)


def _typed(name: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{name} must be of type {kind.__name__}, got {value!r:.80}")
    return value


def _figure(name: str, value: Any, most: float = _LARGEST_FIGURE) -> float:
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise ValueError(f"{name} must be from 0 to {most:g}, got {value!r:.80}")
    return float(value)


def _epoch(number: int, row: Any) -> Epoch:
    """A run that diverges has perplexities that are infinite or NaN."""
    if len(_typed("each epoch", row, list)) != len(Epoch._fields) or row[0] != number:
        raise ValueError(f"its history must have epoch {number}'s {', '.join(Epoch._fields)}, got {row!r:.80}")
    train, valid = (_typed("a perplexity", value, float) for value in row[1:3])
    if train < 1 or valid < 1:
        raise ValueError(f"a perplexity must be at least 1, got {train} and {valid}")
    return Epoch(number, train, valid, _figure("tokens_per_second", row[3]), _figure("an epoch's seconds", row[4]))


def _position(stored: Mapping[str, Any]) -> Position:
    batches, seconds = _typed("its batches", stored["batches"], int), _figure("its seconds", stored["seconds"])
    if batches < 0 or (batches and seconds < 1e-9):
        raise ValueError(f"it cannot have done {batches} batches in {seconds} seconds")
    return Position(batches, _figure("its loss", stored["loss"], sys.float_info.max), seconds)


def read_model(path: Path, run: Run) -> LanguageModel:
    with torch.device("meta"):  # sizes that the tensors do not bear out must allocate nothing
        model = LanguageModel(run.settings, len(run.vocabulary))
    with _opened(path) as file:
        model.load_state_dict(_tensors(file, "model.", model.state_dict()), assign=True)
    return model


def read_optimiser(path: Path, model: LanguageModel, optimiser: torch.optim.Optimizer) -> None:
    state = {}
    with _opened(path) as file:
        for index, (name, parameter) in enumerate(model.named_parameters()):
            if isinstance(optimiser, torch.optim.Adam):
                like = {"step": torch.zeros(()), "exp_avg": parameter, "exp_avg_sq": parameter}
                state[index] = _tensors(file, f"optimiser.{name}.", like)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def _tensors(file: Any, prefix: str, like: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors = {name: file.get_tensor(prefix + name).clone() for name in like}
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype) != (like[name].shape, like[name].dtype):
            raise ValueError(f"{prefix}{name} is {tensor.dtype} {tuple(tensor.shape)}, which its settings contradict")
    return tensors


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    path = locate(path)
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError("something else wrote it")
            if int(metadata["version"]) > _VERSION:
                raise ValueError(f"it has format version {metadata['version']}, and needs a newer fusedrnn")
            if int(metadata["version"]) < 1:
                raise ValueError(f"it has format version {metadata['version']}, which never existed")
            yield file
    except (safetensors.SafetensorError, UserError, ValueError, TypeError, LookupError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} cannot be read as a language model's checkpoint: {cause}") from None
