"""A read-only look at a sharded module, for tools and tests."""

from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.claiming import buffers_of
from shardwise.engine.parameter import Site
from shardwise.engine.unit import WRAPPED_ATTRIBUTE, Unit, unit_of


class ShardedState:
    """What `fully_shard.state(module)` returns."""

    __slots__ = ("_unit",)

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    @property
    def managed_modules(self) -> list[nn.Module]:
        """The module and its descendants, less those that were sharded or replicated before it."""
        return list(self._unit.managed_modules)

    @property
    def managed_parameters(self) -> list[nn.Parameter]:
        return [parameter.sharded for parameter in self._unit.parameters]

    @property
    def managed_buffers(self) -> list[Tensor]:
        return buffers_of(self._unit)

    @property
    def parameter_sites(self) -> list[list[Site]]:
        """For each managed parameter, the `(module, attribute name)` pairs that refer to it, owner first."""
        return [list(parameter.sites) for parameter in self._unit.parameters]

    @property
    def tensor_parallel_aware(self) -> bool:
        """Whether the mesh is a slice of a larger one, whose other dimensions may split the parameters too."""
        mesh = self._unit.mesh.mesh
        return _torch.root_mesh(mesh).ndim > mesh.ndim

    # The first forward settles the rest; until then they are None.

    @property
    def is_root(self) -> bool | None:
        return self._unit.is_root

    @property
    def all_states(self) -> list["ShardedState"] | None:
        """The states of the root and of every sharded module under it, in module order."""
        tree = self._unit.tree
        if tree is None or self.is_root is None:
            return None
        return [unit.view for unit in tree.units if unit.view is not None]

    @property
    def module_fqn(self) -> str | None:
        return self._unit.module_fqn

    @property
    def parameter_fqns(self) -> list[str] | None:
        return None if self.is_root is None else [parameter.name for parameter in self._unit.parameters]


def state_of(module: nn.Module) -> ShardedState | None:
    """The module's state, or None if it was not given to `fully_shard` or the wrapper class."""
    unit = unit_of(_torch.child_table(module).get(WRAPPED_ATTRIBUTE, module))  # type: ignore[arg-type]
    return None if unit is None else unit.view
