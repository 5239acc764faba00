"""Undoes an in-place change to modules that fails midway."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def all_or_nothing(modules: Iterable[nn.Module], tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """On any exception, the modules get back their classes and attributes, and the tensors their values.

    A module keeps its parameters and hooks in dicts. Those are refilled and not replaced, since hooks' handles refer
    to them.
    """
    classes = [(module, type(module)) for module in modules]
    attributes = [vars(module) for module, _ in classes]
    nested = [value for own in attributes for value in own.values() if type(value) in (dict, OrderedDict, list)]
    contents = [(container, container.copy()) for container in (*attributes, *nested)]
    values = [(tensor, tensor.detach().clone()) for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    try:
        yield
    except BaseException:
        for module, kind in classes:
            object.__setattr__(module, "__class__", kind)
        for container, items in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        with torch.inference_mode():  # in which any tensor may be written
            for tensor, value in values:
                tensor.data.copy_(value)
        raise
