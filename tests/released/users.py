"""A user's own cells and classes. The stored pickles name these classes, so they cannot be moved or renamed."""

from torch import nn

import fusedrnn
import fusedrnn.torch
from fusedrnn import cells


def every_operation(x, h, c):
    a, b, gate = cells.layer_norm(cells.linear(x, "ih", gates=3), eps=0.01) * cells.vector("gain", 3, initial=1.0)
    a = a + cells.linear(h, "hh", bias=False)
    b = b - cells.linear(cells.sigmoid(gate) * c, "mix")
    gate = gate + cells.linear(h, "hh", bias=False) + cells.vector("shift")
    smooth = cells.log(1 + cells.softplus(a)) / cells.sqrt(2 + b**2) + cells.exp(-abs(gate))
    bent = cells.minimum(a, 0.5) + cells.maximum(b, -0.5) + cells.relu(gate)
    c = cells.where(a > b, smooth, 0.5 * c) + cells.where(gate <= 0, cells.tanh(bent), 0.25)
    return cells.linear(cells.tanh(c), "hr", projection=True), c


class NamedGRU(fusedrnn.GRU):
    """It has a `__dict__`."""


class SlottedLSTM(fusedrnn.LSTM):
    __slots__ = ("note",)


class Describing:
    def describe(self):
        return self.note


class OwnLSTM(nn.LSTM):
    """Its `zoneout` is its own attribute, and not fusedrnn's regulariser."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.note, self.zoneout = "own", "unrelated"


class OwnGRUCell(nn.GRUCell):
    pass


class MixedGRU(Describing, nn.GRU):
    pass


class DerivedGRU(fusedrnn.torch.GRU):
    pass


class Model(nn.Module):
    """Runs its members side by side, and gives `resets` and `history` to those named in `extended`."""

    def __init__(self, extended=(), **members):
        super().__init__()
        self.members, self.extended = nn.ModuleDict(members), extended

    def forward(self, x, lengths, resets):
        results = []
        for name, member in self.members.items():
            if isinstance(member, nn.RNNCellBase):
                results.append(member(x[1], member(x[0])))
            elif name in self.extended:
                results.append(member(x, lengths=lengths, resets=resets, history=True))
            else:
                results.append(member(x))
        return results
