"""`summon_full_params`: whole parameters in place of the shards, for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard

from shardwise import _torch
from shardwise.checkpoint.values import whole_of
from shardwise.engine.parameter import Exposure, ManagedParameter
from shardwise.engine.unit import Unit


@contextmanager
def summoned(
    units: Sequence[Unit], *, writes_back: bool, first_only: bool, on_cpu: bool, with_gradients: bool
) -> Iterator[None]:
    if writes_back and first_only:
        raise NotImplementedError("With rank0_only, the other ranks cannot get the changes. Pass writeback=False.")
    units = [unit for unit in dict.fromkeys(needed for unit in units for needed in unit.needs) if not unit.set_aside]
    if any(unit.users for unit in units):
        raise RuntimeError("summon_full_params cannot be used during a forward or backward.")
    loan = _Loan(units, writes_back)
    for parameter in (parameter for unit in units for parameter in unit.parameters):
        parameter.unit.expose(Exposure.SHARDS)
        parameter.adopt()
        keeps, gradient = not first_only or parameter.mesh.is_first, parameter.sharded.grad if with_gradients else None
        values = [
            _gathered(parameter, tensor, on_cpu) for tensor in (parameter.sharded, gradient) if tensor is not None
        ]
        if keeps:
            whole = loan.wholes[parameter] = nn.Parameter(values[0], parameter.sharded.requires_grad)
            whole.grad = values[1] if gradient is not None else None
    loan.lend()
    try:
        yield
    finally:
        loan.take_back()
        if writes_back:
            loan.write(with_gradients)


class _Loan:
    def __init__(self, units: Sequence[Unit], writes_back: bool) -> None:
        self._units, self._writes_back = units, writes_back
        self.wholes: dict[ManagedParameter, Tensor] = {}

    def lend(self) -> None:
        for unit in self._units:
            unit.expose(Exposure.SHARDS)
            unit.set_aside = self._during_a_call
        for parameter, whole in self.wholes.items():
            for table, name in parameter.tables:
                table[name] = whole

    def take_back(self) -> None:
        for unit in self._units:
            unit.expose(Exposure.SHARDS)
            unit.set_aside = None
        for parameter in self.wholes:
            table, name = parameter.tables[0]
            if table[name] is not parameter.sharded:
                self.wholes[parameter] = table[name]  # the user may have assigned a new one
            for table, name in parameter.tables:
                table[name] = parameter.sharded

    @torch.no_grad()
    def write(self, with_gradients: bool = False) -> None:
        for parameter, whole in self.wholes.items():
            shard = parameter.sharded
            _torch.local_of(shard).copy_(_shard_of(parameter, whole))
            shard.requires_grad_(whole.requires_grad)
            if with_gradients and whole.grad is None:
                shard.grad = None
            elif with_gradients and whole.grad is not None:
                part = torch.empty_like(_torch.local_of(shard)).copy_(_shard_of(parameter, whole.grad))
                shard.grad = _torch.wrap(part, parameter.spec)

    @contextmanager
    def _during_a_call(self) -> Iterator[None]:
        """A forward runs on the shards, so they get the changes, if only until it ends."""
        self.take_back()
        shards = [] if self._writes_back else [_torch.local_of(parameter.sharded) for parameter in self.wholes]
        backups = [shard.clone() for shard in shards]
        self.write()
        try:
            yield
        finally:
            for shard, backup in zip(shards, backups, strict=True):
                shard.copy_(backup)
            self.lend()


@torch.no_grad()
def _gathered(parameter: ManagedParameter, tensor: Tensor, on_cpu: bool) -> Tensor:
    """A copy, in the form that the parameter had before sharding."""
    data, layout, local = parameter.mesh, parameter.layout, _torch.local_of(tensor)
    spec = _torch.make_spec(data.mesh, data.placements(Shard(layout.dim)), layout.shape, local.dtype)
    whole = whole_of(_torch.wrap(local, spec))
    return parameter.as_module_sees_it(whole if whole.is_meta else whole.to("cpu" if on_cpu else parameter.unit.device))


def _shard_of(parameter: ManagedParameter, whole: Tensor) -> Tensor:
    local = _torch.local_of(whole)
    if local.shape != parameter.layout.shape:
        raise RuntimeError(f"'{parameter.name}' changed its shape inside summon_full_params. Do that before wrapping.")
    return parameter.layout.shard_of(local, parameter.mesh.shard_rank)
