"""One parameter at rest: its shard, and the places where the model refers to it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwise import _torch
from shardwise.engine.dtensor_rules import apply_rules_to
from shardwise.engine.replaced import note_replaced
from shardwise.errors import ShardwiseError
from shardwise.layout import Layout
from shardwise.mesh import DataMesh, have_same_ranks

if TYPE_CHECKING:
    from shardwise.engine.unit import Unit

Site = tuple[nn.Module, str]


class Exposure(Enum):
    """What modules give for their parameters."""

    SHARDS = auto()
    GATHERED = auto()
    GATHERED_ATTRIBUTES = auto()  # `module.weight` is gathered, but `parameters()` and `state_dict()` give shards


class ManagedParameter:
    """Cuts `original` along `dim`, which may already be a DTensor over other ranks, as under tensor parallelism."""

    def __init__(self, unit: "Unit", name: str, original: nn.Parameter, mesh: DataMesh, dim: int) -> None:
        if _torch.FSDP_FOLLOWS_GRAD_DTYPE and original.grad_dtype not in (None, original.dtype):
            raise ValueError("its grad_dtype is not supported; keep it in that type, and compute in an mp_policy's")
        self.unit, self.name = unit, name
        self.sites: list[Site] = []
        self.tables: list[tuple[dict[str, Any], str]] = []
        whole = _torch.local_of(original).detach()
        self.mesh = mesh if whole.ndim else mesh.without_sharding()
        self.layout = Layout(tuple(whole.shape), self.mesh.shard_count, dim)
        self._outer = (original.device_mesh, original.placements) if isinstance(original, DTensor) else None

        rest_mesh, placements = self._place(original, dim)
        self.spec = _torch.make_spec(rest_mesh, placements, original.shape, original.dtype)
        part = self.layout.shard_of(whole, self.mesh.shard_rank)
        shard = torch.empty(part.shape, dtype=part.dtype, device="meta" if part.is_meta else unit.residence.device)
        self.sharded = _torch.wrap_as_parameter(self._at_rest(shard.copy_(part)), self.spec, original.requires_grad)
        self.sharded.__dict__.update(original.__dict__)
        apply_rules_to(self)

    @property
    def is_split(self) -> bool:
        """Whether its module computes with a DTensor."""
        return self._outer is not None

    def add_site(self, module: nn.Module, attribute: str) -> None:
        self.sites.append((module, attribute))
        self.tables.append((_torch.parameter_table(module), attribute))
        _torch.parameter_table(module)[attribute] = self.sharded

    def is_replaced(self) -> bool:
        return any(table.get(attribute) is not self.sharded for table, attribute in self.tables)

    def adopt(self) -> None:
        """Follow whatever replaced the parameter or its memory, such as `to_empty` or loading with `assign=True`."""
        registered = (table.get(attribute) for table, attribute in self.tables)
        current = next((found for found in registered if found is not self.sharded), self.sharded)
        if not isinstance(current, DTensor) or not self._is_cut_like(current):
            raise ShardwiseError(
                f"Rank {dist.get_rank()}: '{self.name}' was replaced after sharding by {_describe(current)}, but it "
                f"must stay {_describe(self.sharded)}. Change the model before sharding it, or use distribute_tensor."
            )
        if current.dtype != self.spec.tensor_meta.dtype:  # type: ignore[union-attr]
            self.spec = _torch.make_spec(self.spec.mesh, self.spec.placements, current.shape, current.dtype)
        local = _torch.local_of(current).requires_grad_(False)
        if (placed := self._at_rest(local)) is not local:
            torch.utils.swap_tensors(current, _torch.wrap_as_parameter(placed, self.spec, current.requires_grad))
        if current is not self.sharded:
            note_replaced(self.sharded, f"'{self.name}' of {self.unit.name}")
        self.sharded = current
        apply_rules_to(self)  # it may be a deep copy
        for table, attribute in self.tables:
            table[attribute] = current

    def as_module_sees_it(self, full: Tensor) -> Tensor:
        """The gathered tensor, in the form that the parameter had before sharding."""
        if self._outer is None:
            return full
        return _torch.wrap(full, _torch.make_spec(*self._outer, self.sharded.shape, full.dtype))

    def plain_gradient(self, gradient: Tensor) -> Tensor:
        """This rank's term of the gathered tensor's gradient, as a new tensor, so that sharing can be seen."""
        if isinstance(gradient, DTensor):
            assert self._outer is not None
            mesh, placements = self._outer
            if gradient.placements == placements:
                return _torch.local_of(gradient).detach()
            names = mesh.mesh_dim_names or [None] * mesh.ndim
            both = zip(names, gradient.placements, placements, strict=True)
            wanted = [found if name in self.mesh.names_in_whole else own for name, found, own in both]
            with torch.no_grad():
                gradient = gradient.redistribute(placements=wanted).to_local()
            gradient = getattr(gradient, "wait", lambda: gradient)()
        return (gradient.to_dense() if gradient.is_sparse else gradient).detach()

    def _place(self, original: Tensor, dim: int) -> tuple[Any, Sequence[Placement]]:
        data = self.mesh
        if not isinstance(original, DTensor):
            if data.whole is not None:
                raise ValueError("with dp_mesh_dims it must be a DTensor on the whole mesh; use distribute_module")
            if data.copies is not None:
                return _torch.join_meshes([data.mesh, data.copies]), [*data.placements(Shard(dim)), Replicate()]
            return data.mesh, data.placements(Shard(dim))
        mesh, placements = original.device_mesh, list(original.placements)
        if mesh.device_type != data.mesh.device_type:
            raise ValueError(
                "tensor parallelism and sharding need a mesh of the same type, "
                f"but got {mesh.device_type} for DTensor and {data.mesh.device_type} for FSDP"
            )
        if mesh.mesh_dim_names is None or data.mesh.mesh_dim_names is None:
            raise ValueError("it is a DTensor, so its mesh and the one to shard over must be slices of one named mesh")
        others = dict(zip(mesh.mesh_dim_names, placements, strict=True))
        if any(others.pop(name, None) != Replicate() for name in data.names_in_whole):
            raise ValueError(f"it must be placed Replicate() on the mesh dimensions {data.names_in_whole}")
        pieces = _torch.spec_of(original).num_shards_map[dim] if original.ndim else 1
        along = _torch.StridedShard(dim, split_factor=pieces) if pieces > 1 else Shard(dim)
        meshes = [data.mesh, mesh[tuple(others)] if data.whole else mesh] if others else [data.mesh]
        return _torch.join_meshes(meshes), [*data.placements(along), *others.values()]

    def _is_cut_like(self, other: DTensor) -> bool:
        return (
            other.shape == self.spec.shape
            and other.placements == self.spec.placements
            and _torch.local_of(other).shape == self.layout.shard_shape(self.mesh.shard_rank)
            and have_same_ranks(other.device_mesh, self.spec.mesh)
        )

    def _at_rest(self, local: Tensor) -> Tensor:
        return local.contiguous() if local.is_meta else self.unit.residence.settle(local.contiguous())


def _describe(value: Any) -> str:
    if isinstance(value, DTensor):
        return f"a DTensor of shape {tuple(value.shape)} placed {value.placements} on {value.device_mesh}"
    return f"a plain tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
