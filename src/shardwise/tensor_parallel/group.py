"""The ranks of one tensor-parallel mesh, and what their layers share."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardwise import _torch
from shardwise.mesh import device_of, job_table
from shardwise.settings import Settings
from shardwise.tensor_parallel.streams import RandomStreams
from shardwise.transport import exchange_for

SAMPLE_SIZE = 16

logger = logging.getLogger("shardwise")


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
        self._has_warned = False

    def warn_if_unequal(self, tensor: Tensor, label: str) -> None:
        """Compare a sample of a tensor that should be the same on all ranks."""
        if self._has_warned or self.size == 1 or not tensor.numel() or tensor.is_meta or tensor.is_complex():
            return
        sample = tensor.detach().flatten()[:: tensor.numel() // SAMPLE_SIZE + 1].float().tolist()
        self.exchange.share_number(0, label)  # so that a rank which is elsewhere gets a clear error
        samples = [torch.tensor(values, device="cpu") for values in self.exchange.channel.share(sample)]
        slack = 0.05 * float(samples[0].nan_to_num().abs().max())  # some kernels are not deterministic
        if not all(s.shape == samples[0].shape and s.allclose(samples[0], 0, slack, True) for s in samples):
            self._has_warned = True
            logger.warning(
                "The ranks of a tensor-parallel group gave different inputs to %s, so its results are wrong. Give "
                "them the same batch, and build the model from the same seed on each.",
                label,
            )

    @_torch.never_compile
    def before_forward(self, module: nn.Module, *_: Any) -> None:
        self.streams.align(type(module).__name__)

    @_torch.never_compile
    def after_forward(self, *_: Any) -> None:
        self.streams.use_shared()
        self.last_input = None

    def _make_spec(self, placement: Placement, shape: tuple[int, ...], dtype: torch.dtype) -> _torch.Spec:
        return _torch.make_spec(self.mesh, [placement], shape, dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorGroup":
        return self

    def __reduce__(self) -> Any:
        return group_for, (self.mesh,)
