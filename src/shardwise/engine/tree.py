"""A tree: the units under one outermost module, which are checked and bound together."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise import _torch
from shardwise.channel import Channel
from shardwise.channel.likeness import check_alike
from shardwise.engine.borrowing import stop_watching
from shardwise.engine.bucket import compute_dtype
from shardwise.engine.claiming import managed_parameters_of
from shardwise.engine.parameter import Exposure
from shardwise.engine.unit import Unit, unit_of
from shardwise.errors import ShardwiseError

if TYPE_CHECKING:
    from shardwise.engine.entries import History
    from shardwise.engine.schedule import Schedule


class Tree:
    def __init__(self, units: Sequence[Unit], structure: "_Structure | None" = None) -> None:
        self.units, self.root, self._structure = list(units), units[0], structure
        self.number = 0  # the same on all ranks; 0 until bound
        self.is_bound = False
        self.schedule: Schedule | None = None
        self.history: History | None = None
        self.shards: list[Tensor] = []  # as bound
        self.has_lent = False  # a forward or a loss has read a parameter outside its unit, so a recomputation may
        self.offloads = list(dict.fromkeys(unit.residence for unit in units if unit.residence.offloads))
        self.is_compared = False  # with the other ranks' models, since a layer was last frozen or thawed
        self.forwards = 0  # that have ended
        meshes = dict.fromkeys([unit.mesh for unit in units] + [p.mesh for unit in units for p in unit.parameters])
        self.mesh = max(meshes, key=lambda mesh: mesh.mesh.size())  # its ranks agree on the schedule
        self.ranks = self.mesh.ranks
        if strays := [mesh.mesh for mesh in meshes if not mesh.ranks <= self.ranks]:
            raise ShardwiseError(
                f"{self.root.name} is sharded over both {self.mesh.mesh} and {strays[0]}. "
                "Shard the outermost module over a mesh that holds the ranks of all the others."
            )
        for unit in units:
            unit.tree = self

    def needs_binding(self) -> bool:
        """Whether any parameter or its memory has been replaced. Raises if the model cannot run."""
        stop_watching(self.shards)
        if self._structure and self._structure.has_changed():
            self._structure = _Structure(self.root)
        for unit in self.units:
            if unit.exposure is not Exposure.SHARDS and not unit.users:
                unit.expose(Exposure.SHARDS)
        if self.is_bound and all(unit.users or all(b.is_current() for b in unit.buckets) for unit in self.units):
            return False
        self.is_bound = False
        for unit in self.units:
            for parameter in unit.parameters:
                parameter.adopt()
            _check_devices(unit)
        return True

    def unlink_frozen_or_thawed(self) -> None:
        """A bucket's autograd node leads only to the shards that were trained when it was made."""
        for unit in self.units:
            for bucket in unit.buckets:
                if bucket.has_frozen_or_thawed():
                    unit.expose(Exposure.SHARDS)
                    bucket.unlink()
                    self.is_compared = False

    def check_alike(self, channel: Channel) -> None:
        """Raise on all ranks unless all built the same model."""
        lines = [
            f"{'the frozen ' * (not p.sharded.requires_grad)}'{p.name}' in {unit.name}, "
            f"of shape {tuple(p.sharded.shape)}, stored as {p.sharded.dtype}, "
            f"computed as {compute_dtype(p)} and placed {p.spec.placements}"
            for unit in self.units
            for p in unit.parameters
        ]
        check_alike(lines, channel.share)
        self.is_compared = True


def tree_for_forward(unit: Unit) -> Tree:
    """The unit's tree. The first unit to run becomes the root of all those under it."""
    if unit.is_root is not None:
        assert unit.tree is not None
        return unit.tree
    names = _module_names(unit)
    members: dict[Unit, list[str]] = {}
    for module, name in names.items():
        if member := unit_of(module):
            members.setdefault(member, []).append(name)
            if member.is_root is not None:
                raise ShardwiseError(
                    f"The sharded state has already been lazily initialized for {name}, by a forward of its own. "
                    "Run forward through the root module first."
                )
    tree = Tree(list(members), _Structure(unit))
    for member, own_names in members.items():
        member.is_root, member.module_fqn = member is unit, ", ".join(own_names)
        member.name = member.name if member is unit else f"'{member.module_fqn}'"
    return tree


def tree_of(unit: Unit) -> Tree:
    """The unit's tree, or one for it alone that lasts until its root first runs."""
    return unit.tree or Tree([unit])


class _Structure:
    """Names the parameters under a root, checks that all are managed, and notices when modules or parameters come."""

    def __init__(self, root: Unit) -> None:
        names = _module_names(root)
        _name_parameters(names)
        self._children = [_torch.child_table(module) for module in names]
        self._parameters = [_torch.parameter_table(module) for module in names]
        self._seen = self._look()

    def has_changed(self) -> bool:
        return self._look() != self._seen

    def _look(self) -> object:
        return [*chain.from_iterable(map(dict.values, self._children))], sum(map(len, self._parameters))


def _module_names(unit: Unit) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    for top in unit.modules:
        for name, module in top.named_modules():
            names.setdefault(module, name)
    return names


def _name_parameters(names: dict[nn.Module, str]) -> None:
    ignored = {site for unit in filter(None, map(unit_of, names)) for site in unit.ignored_sites}
    for module, prefix in reversed(names.items()):  # so that a tied parameter ends with its first name
        managed = managed_parameters_of(module)
        for attribute, parameter in reversed(_torch.parameter_table(module).items()):
            name = f"{prefix}.{attribute}" if prefix else attribute
            if attribute in managed:
                managed[attribute].name = name
            elif parameter is not None and parameter.requires_grad and (module, attribute) not in ignored:
                raise ShardwiseError(
                    f"Rank {dist.get_rank()}: '{name}' was added after sharding, so its gradient would never be "
                    "averaged. Add adapters and resize layers before sharding, or shard the new module too."
                )


def _check_devices(unit: Unit) -> None:
    devices = {parameter.name: _torch.local_of(parameter.sharded).device for parameter in unit.parameters}
    if names := [name for name, device in devices.items() if device == torch.device("meta")]:
        raise ShardwiseError(
            f"Rank {dist.get_rank()}: these parameters are still on meta device: {names}. "
            "Call model.to_empty(device=...), then load or initialize the weights."
        )
    for name, device in devices.items():
        if device != unit.residence.device:
            raise ShardwiseError(
                f"Rank {dist.get_rank()}: '{name}' is on {device}, but its mesh computes on {unit.device}. "
                "Move the model back, or shard it with CPUOffloadPolicy."
            )
