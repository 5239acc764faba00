"""All that an operator is told of a module and of a call, beside their tensors.

The operator's schema is fixed, so whatever torch.nn lacks follows the cell in its string, as in
`lstm|weight_dropout=0.5|zoneout=0.1,0.2|random|resets|history`. Exported programs hold these strings.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedrnn.backends.stack import Stack
from fusedrnn.cells.variants import BUILTINS
from fusedrnn.layers.options import cell_from_text, checked_stack

REGULARISERS = ("recurrent_dropout", "weight_dropout", "zoneout")
# The regularisers draw masks; the last input holds the resets; the results end with each state's history.
RANDOM, RESETS, HISTORY = _FLAGS = ("|random", "|resets", "|history")


class Options(NamedTuple):
    cell: str
    sizes: Sequence[int]  # input, hidden, output, layers, directions
    bias: bool
    backend: str

    @classmethod
    def of(cls, stack: Stack, backend: str) -> "Options":
        """For inference."""
        sizes = (stack.input_size, stack.hidden_size, stack.output_size, stack.layers, stack.directions)
        shares = {"zoneout": spelt(stack.zoneout)} if stack.zoneout else {}
        return cls(stack.cell.text, sizes, stack.bias, backend).regularised(shares, training=False)

    def regularised(self, shares: Mapping[str, str], training: bool) -> "Options":
        """`shares` are `spelt`, by the regularisers' names. Out of training only zoneout acts."""
        words = [f"|{name}={shares[name]}" for name in shares if training or name == "zoneout"]
        return self.adding("".join(words) + (RANDOM if training else ""))

    def adding(self, words: str) -> "Options":
        return Options(self.cell + words, self.sizes, self.bias, self.backend)

    def has(self, flag: str) -> bool:
        return flag in self.cell

    @property
    def is_plain(self) -> bool:
        """Whether torch.nn could run it."""
        return self.cell in BUILTINS

    def stack(self, dtype: str = "float32") -> Stack:
        """Its fields have Python's own types, since a cache would take a NumPy integer for the equal `int`."""
        cell, *words = self.cell.split("|")
        width, hidden, output, layers, directions = map(operator.index, self.sizes)
        fields = (cell_from_text(cell), width, hidden, output, layers, directions, bool(self.bias), dtype)
        if self.is_plain:
            return Stack(*fields)
        shares = {}
        for word in words:
            name, _, text = word.partition("=")
            if name in REGULARISERS:
                shares[name] = unspelt(text)
            elif f"|{word}" not in _FLAGS:
                raise ValueError(f"the option {word!r:.80} is unknown, and may need a newer fusedrnn")
        return checked_stack(*fields, **shares)


def spelt(shares: float | tuple[float, ...]) -> str:
    """As text, which the compiler takes for a constant, as it does not a float."""
    return ",".join(map(repr, shares)) if isinstance(shares, tuple) else repr(shares)


def unspelt(text: str) -> Any:
    return tuple(map(float, text.split(","))) if "," in text else float(text)
