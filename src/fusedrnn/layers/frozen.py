"""Layers whose weights were packed once."""

from typing import NoReturn

from fusedrnn.backends.protocol import Engine, Stack
from fusedrnn.layers.base import Recurrent, State


class Frozen(Recurrent[State]):
    """What `layer.freeze()` returns. It is called like the layer, and may be shared by any number of threads."""

    __slots__ = ("_origin",)

    def __init__(self, stack: Stack, batch_first: bool, backend: str, engine: Engine, origin: str) -> None:
        super().__init__(stack, batch_first, backend, engine)
        self._origin = origin

    def __repr__(self) -> str:
        return f"{self._origin}.freeze()"

    def __copy__(self) -> "Frozen[State]":
        return self

    def __deepcopy__(self, memo: object) -> "Frozen[State]":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a frozen layer is packed for this CPU and cannot be pickled: pickle the live layer instead")
