"""A bucket: those parameters of a unit that travel together, from gather to reduce."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine.agreement import MAX_USED_FLAGS
from shardwise.engine.gradients import GradientStore
from shardwise.engine.link import Gradients, link
from shardwise.engine.parameter import Exposure, ManagedParameter
from shardwise.settings import Settings
from shardwise.transport import Route, WeightsSpec, custom_transport, transport_for

if TYPE_CHECKING:
    from shardwise.engine.unit import Unit

Entry = tuple[dict[str, Any], str, Tensor]  # a table, a name in it, and what goes there
OnGradients = Callable[["Bucket", Sequence[int], Gradients], Gradients | None]


def group_parameters(unit: "Unit") -> Iterator[list[ManagedParameter]]:
    """Parameters of one mesh and type go together, large ones first so that a transport can pack the tail."""
    kinds = defaultdict(list)
    for parameter in unit.parameters:
        kinds[parameter.mesh, parameter.sharded.dtype, compute_dtype(parameter)].append(parameter)
    for parameters in kinds.values():
        for piece in _split(parameters, unit.options.bucket_bytes):
            yield sorted(piece, key=lambda parameter: (parameter.layout.dim > 0, -parameter.layout.numel))


def compute_dtype(parameter: ManagedParameter) -> torch.dtype:
    own, wanted = parameter.sharded.dtype, parameter.unit.precision.param_dtype
    # Batch norm takes low-precision inputs, but its weights must match its running statistics.
    if wanted is None or not own.is_floating_point or _torch.keeps_running_statistics(parameter.sites[0][0]):
        return own
    return wanted


def _split(parameters: list[ManagedParameter], most_bytes: int | None) -> Iterator[list[ManagedParameter]]:
    piece: list[ManagedParameter] = []
    nbytes = 0
    for parameter in parameters:
        piece.append(parameter)
        nbytes += parameter.sharded.numel() * parameter.sharded.dtype.itemsize
        if len(piece) == MAX_USED_FLAGS or (most_bytes and nbytes >= most_bytes) or parameter is parameters[-1]:
            yield piece
            piece, nbytes = [], 0


class Bucket:
    """Making one is collective over the parameters' mesh."""

    def __init__(
        self, number: int, parameters: list[ManagedParameter], settings: Settings, on_gradients: OnGradients
    ) -> None:
        self.number, self.parameters, self._on_gradients = number, parameters, on_gradients
        self.unit = unit = parameters[0].unit
        mesh, dtype, options = parameters[0].mesh, compute_dtype(parameters[0]), unit.options
        if mesh.shard_group is not None and (options.all_gather or options.reduce_scatter):
            transport = custom_transport(mesh.shard_group, unit.device, options.all_gather, options.reduce_scatter)
        else:
            transport = transport_for(mesh.shard_group, unit.device, settings)
        replicas = [transport_for(group, unit.device, settings) for group in mesh.replica_groups]
        self.gradients = GradientStore(parameters, transport, replicas, dtype)

        self._shards = [parameter.sharded for parameter in parameters]
        self._locals = [_torch.local_of(shard) for shard in self._shards]
        nearby = unit.nearby_size if mesh == unit.mesh else None
        spec = WeightsSpec(
            [parameter.layout for parameter in parameters], dtype, unit.device, nearby, unit.residence.supply
        )
        self.weights = transport.bind(self._locals, spec)
        self.storage_ids = {_torch.storage_id(full) for full in self.weights.full}
        self._addresses = [local.data_ptr() for local in self._locals]

        self.linked: list[Tensor] = []  # what the modules compute with
        self._at_rest = self._entries(self._shards)
        self._in_use: list[Entry] = []
        self._as_attributes: list[Entry] = []
        self.node: Any = None
        self._stream: object = None  # that the node was made on
        self._trained: list[bool] | None = None  # which shards it leads to; None while there is no link
        self.fresh = False  # `weights` hold, or will soon hold, the shards' present values
        self.has_nearby_copy = False
        self.asked_in_round = 0
        self.stamp: object = None  # the shards' versions when last gathered, if that copy may outlive a call
        self.ran_in_backward = -1

    def is_current(self) -> bool:
        """Whether the modules still hold the parameters and the memory that this bucket was made for."""
        return (
            all(map(operator.is_, _torch.locals_of(self._shards), self._locals))
            and (self.unit.residence.moves_shards or list(map(Tensor.data_ptr, self._locals)) == self._addresses)
            and all(table.get(name) is shard for table, name, shard in self._at_rest)
        )

    def expose(self, before: Exposure, after: Exposure) -> None:
        if after is Exposure.GATHERED or before is Exposure.GATHERED:
            for table, name, tensor in self._in_use if after is Exposure.GATHERED else self._at_rest:
                table[name] = tensor
        if after is Exposure.GATHERED_ATTRIBUTES:
            for attributes, name, tensor in self._as_attributes:
                attributes[name] = tensor  # found before the parameter table is
        elif before is Exposure.GATHERED_ATTRIBUTES:
            for attributes, name, _ in self._as_attributes:
                attributes.pop(name, None)

    def needs_link(self, stream: object) -> bool:
        return self._trained is None or stream != self._stream

    def has_frozen_or_thawed(self) -> bool:
        """Since it was linked."""
        return [shard.requires_grad for shard in self._shards] != self._trained

    def unlink(self) -> None:
        self.linked, self._in_use, self._as_attributes, self.node, self._trained = [], [], [], None, None

    def link(self, stream: object) -> None:
        self.unlink()  # or autograd would reuse the old node's accumulators, and their stream
        pairs = zip(self.parameters, self.weights.full, strict=True)
        tensors = [parameter.as_module_sees_it(full.data) for parameter, full in pairs]
        self.linked, self.node = link(self._shards, tensors, self._receive)
        self._in_use = self._entries(self.linked)
        pairs = zip(self.parameters, self.linked, strict=True)
        self._as_attributes = [(vars(module), name, tensor) for p, tensor in pairs for module, name in p.sites]
        self._stream, self._trained = stream, [shard.requires_grad for shard in self._shards]

    def gathered(self, parameter: ManagedParameter) -> Tensor:
        return self.linked[self.parameters.index(parameter)]

    def has_gradient_hooks(self) -> bool:
        return any(map(_torch.gradient_hooks, self._shards))

    def versions(self) -> list[int]:
        return [_torch.version_of(tensor) for tensor in (*self._shards, *self._locals)]

    def start_gather(self, route: Route) -> None:
        self.weights.start(route)
        self.fresh, self.has_nearby_copy, self.asked_in_round = True, False, 0

    def free(self, keep_nearby: bool = False) -> None:
        self.has_nearby_copy = keep_nearby and self.fresh
        self.weights.free(self.has_nearby_copy)
        self.fresh = False

    def _entries(self, tensors: list[Tensor]) -> list[Entry]:
        """Where each tensor goes in the modules' parameter tables."""
        return [(*place, tensor) for p, tensor in zip(self.parameters, tensors, strict=False) for place in p.tables]

    def _receive(self, indices: Sequence[int], gradients: Gradients) -> Gradients | None:
        return self._on_gradients(self, indices, gradients)
