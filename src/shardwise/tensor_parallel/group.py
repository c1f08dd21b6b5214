"""The ranks of one tensor-parallel mesh, and what their layers share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardwise import _torch
from shardwise.mesh import device_of, is_capturing, job_table
from shardwise.settings import Settings
from shardwise.tensor_parallel.streams import RandomStreams
from shardwise.transport import exchange_for

FORWARDS_PER_CHECK = 1009  # a prime, so that modules which were split one by one take turns


def group_for(mesh: DeviceMesh) -> "TensorGroup":
    """All the mesh's ranks must call this."""
    settings = Settings.from_environment()
    table, key = job_table(), ("tensor group", mesh.get_group().group_name, mesh, settings)
    if key not in table:
        table[key] = TensorGroup(mesh, settings)
    return table[key]


class TensorGroup:
    def __init__(self, mesh: DeviceMesh, settings: Settings) -> None:
        group, device = mesh.get_group(), device_of(mesh)
        self.mesh, self.rank, self.size = mesh, group.rank(), group.size()
        self.exchange = exchange_for(group, device, settings)
        # One per process group, since meshes over the same group share the generator.
        streams = RandomStreams(group, self.exchange, device)
        self.streams: RandomStreams = job_table().setdefault(("streams", group.group_name, device), streams)
        self.spec = functools.lru_cache(maxsize=256)(self._make_spec)
        self.last_input: Any = None
        self.on_whole: list[Callable[[Tensor], None]] = []  # told of activations that are equal on all ranks
        self.has_warned = False
        self.is_checking = False  # in this forward, layers compare the ranks' values as at their first call
        self._device, self._forwards = device, 0

    @_torch.never_compile
    def before_forward(self, module: nn.Module, *_: Any) -> None:
        self.streams.align(type(module).__name__)
        if not is_capturing(self._device):  # so the ranks have just met, and their counts stay equal
            self._forwards += 1
            self.is_checking = not self._forwards % FORWARDS_PER_CHECK

    @_torch.never_compile
    def after_forward(self, *_: Any) -> None:
        self.streams.use_shared()
        self.last_input, self.is_checking = None, False

    def _make_spec(self, placement: Placement, shape: tuple[int, ...], dtype: torch.dtype) -> _torch.Spec:
        return _torch.make_spec(self.mesh, [placement], shape, dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorGroup":
        return self

    def __reduce__(self) -> Any:
        return group_for, (self.mesh,)
