"""The processes of a run: one, or those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import distributed

from fusedrnn.lm.settings import UserError
from fusedrnn.runtime.system import started_by_torchrun

# If DistributedDataParallel lets go of a Gloo group last, it holds the GIL while it waits for a thread that wants it.
_groups: list[object] = []


class Workers(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    def total(self, value: float) -> float:
        if self.size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor)
        return tensor.item()

    def synchronised(self, model: torch.nn.Module) -> torch.nn.Module:
        """Wraps the model so that its gradients are averaged over the workers."""
        return torch.nn.parallel.DistributedDataParallel(model) if self.size > 1 else model


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} cannot be used: {str(error).splitlines()[0][:200]}") from None
    return device


@contextmanager
def joined(device: torch.device) -> Iterator[Workers]:
    if not started_by_torchrun():
        yield Workers(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _groups.append(distributed.group.WORLD)
    try:
        yield Workers(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
