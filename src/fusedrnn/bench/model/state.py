"""Which of a model's outputs feed which of its inputs on the next call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusedrnn.bench.checking import Array
from fusedrnn.bench.model.feeds import by_name

# What tells an input's name from its output's: h_in and h_out, h0 and hn, prev_state and next_state.
_AFFIXES = re.compile(r"input|output|in|out|prev|next|new|[\W_]|[n0]$")
_STATE_WORDS = re.compile(r"[hc]x?\d*$|hidde|state|cache")


def find_state(feed: Mapping[str, Array], results: Mapping[str, Any], given: Sequence[str]) -> dict[str, str]:
    """Returns the output that feeds each state input: as `--state` gives them, or else by a guess from one call."""
    outputs = {name: value for name, value in results.items() if hasattr(value, "dtype")}  # not sequences or maps
    if not given:
        return _guessed(feed, outputs)
    state = {} if list(given) == ["none"] else by_name("--state", given, list(feed))
    for name, source in state.items():
        fitting = [n for n, y in outputs.items() if (y.size, y.dtype) == (feed[name].size, feed[name].dtype)]
        if source not in fitting:
            choices = ", ".join(fitting) or "there is none"
            raise ValueError(f"--state {name} must be an output of its size and type ({choices}), got {source!r}")
    return state


def _guessed(feed: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, str]:
    """Pairs floats of one shape, first by name and then in order.

    The first input and output that no name pairs are signals, and so is an input of the same shape as that.
    """
    alike = [
        (name, source)
        for name, x in feed.items()
        for source, y in outputs.items()
        if x.dtype.kind == "f" and (x.dtype, x.squeeze().shape) == (y.dtype, y.squeeze().shape)
    ]
    named = [(name, source) for name, source in alike if _stem(name) == _stem(source) and not _stem(name).isdecimal()]
    if feed.keys() <= dict(named).keys() or not _STATE_WORDS.match(_stem(next(iter(feed)))):
        named = [pair for pair in named if pair[0] != next(iter(feed))]  # such as audio_in and audio_out
    signal = next((x.shape for name, x in feed.items() if name not in dict(named)), None)
    result = next((name for name in outputs if name not in dict(named).values()), None)
    state: dict[str, str] = {}
    for name, source in named + [pair for pair in alike if pair[1] != result and feed[pair[0]].shape != signal]:
        if source not in state.values():
            state.setdefault(name, source)
    return {name: state[name] for name in feed if name in state}


def _stem(name: str) -> str:
    return _AFFIXES.sub("", name.lower())
