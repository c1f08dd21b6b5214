"""A unit: the parameters of one `fully_shard` or `replicate` call, and its options."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from shardwise.engine.agreement import Sync
from shardwise.engine.parameter import Exposure, ManagedParameter, Site
from shardwise.mesh import DataMesh, device_of
from shardwise.offload import residence_for
from shardwise.policies import MixedPrecisionPolicy, OffloadPolicy

if TYPE_CHECKING:
    from shardwise.engine.bucket import Bucket
    from shardwise.engine.tree import Tree

UNIT_ATTRIBUTE = "_shardwise_unit"
WRAPPED_ATTRIBUTE = "_fsdp_wrapped_module"  # where the wrapper class keeps its module; other libraries know the name


@dataclass
class Options:
    """What users may change between steps."""

    reshard_after_forward: bool | int | None = None  # None: true except for the root
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    reduces: bool = True
    all_reduces: bool = True
    divide_factor: float | None = None
    static_graph: bool = False
    bucket_bytes: int | None = None  # reduce in pieces of this size, without waiting for the rest of the unit
    broadcasts_buffers: bool = False
    forward_prefetch: list["Unit"] = field(default_factory=list)
    backward_prefetch: list["Unit"] = field(default_factory=list)
    all_gather: Any = None
    reduce_scatter: Any = None
    all_reduce_hook: Callable[[Tensor], None] | None = None

    @property
    def sync(self) -> Sync:
        if not self.reduces:
            return Sync.NOWHERE
        return Sync.EVERYWHERE if self.all_reduces else Sync.SHARDS_ONLY


class Unit:
    def __init__(
        self,
        modules: Sequence[nn.Module],
        mesh: DataMesh,
        options: Options,
        precision: MixedPrecisionPolicy,
        offload: OffloadPolicy = OffloadPolicy(),
    ) -> None:
        self.modules, self.mesh, self.options, self.precision = list(modules), mesh, options, precision
        self.device, self._offload = device_of(mesh.mesh), offload
        self.managed_modules: list[nn.Module] = []
        self.parameters: list[ManagedParameter] = []
        self.ignored_sites: list[Site] = []
        self.needs = [self]  # and the units that own the parameters which it shares with them
        self.view: Any = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.name = type(self.modules[0]).__name__
        self.residence = residence_for(self._offload, self.device)
        self.is_root: bool | None = None
        self.module_fqn: str | None = None
        self.tree: Tree | None = None
        self.buckets: list[Bucket] = []
        self.exposure = Exposure.SHARDS
        self.users = 0  # running forwards and backwards that read the gathered weights
        self.pinned = False  # gathered by `unshard`
        self.held_from: int | None = None  # nodes from this number on may read the weights with no hook to warn us
        self.recomputes_due = 0
        self.forwards: Counter[tuple[bool, bool]] = Counter()  # by training mode and grad mode
        self.is_lent_in_forward = False  # to another unit, by a forward that has a backward
        # While whole parameters are summoned: puts the shards back for the length of a call.
        self.set_aside: Callable[[], AbstractContextManager] | None = None
        self.next_in_forward: Unit | None = None
        self.next_in_backward: Unit | None = None

    @property
    def held(self) -> bool:
        return self.held_from is not None

    @property
    def keeps_after_forward(self) -> bool:
        choice = self.options.reshard_after_forward
        return bool(self.is_root) if choice is None else choice is False

    @property
    def nearby_size(self) -> int | None:
        choice = self.options.reshard_after_forward
        return None if isinstance(choice, bool) else choice

    def followers(self, link: str, count: int) -> list["Unit"]:
        """The units that came next last time, by `next_in_forward` or `next_in_backward`."""
        chain, unit = [], self
        while count and (unit := getattr(unit, link)) is not None:
            chain.append(unit)
            count -= 1
        return chain

    def expose(self, exposure: Exposure) -> None:
        before, self.exposure = self.exposure, exposure
        if exposure is before:
            return
        for bucket in self.buckets:
            bucket.expose(before, exposure)

    def hide_if_lent(self) -> None:
        """In backward, so that a recomputation borrows as its forward did, and saves nothing that will be freed."""
        for unit in self.needs:
            if unit.is_lent_in_forward and not unit.pinned:
                unit.expose(Exposure.SHARDS)

    def free(self, keep_nearby: bool = False) -> None:
        """Go back to shards alone, unless a forward or backward is reading the weights."""
        if not self.users:
            self.pinned, self.held_from = False, None
            self.expose(Exposure.SHARDS)
            for bucket in self.buckets:
                bucket.free(keep_nearby)

    def unbind(self) -> None:
        """Have the next forward make new buckets."""
        self.free()
        if self.tree is not None:
            self.tree.is_bound = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own shards and binds at its own first forward."""
        return {
            **self.__dict__,
            **dict.fromkeys(("tree", "buckets", "residence", "next_in_forward", "next_in_backward")),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_afresh()


@dataclass(eq=False, slots=True)
class Use:
    """One forward of a unit, or what one backward of it has recorded for a second."""

    unit: Unit
    first_node: int  # the number that autograd gave to its first node
    buckets: list["Bucket"]
    end_node: int = 0  # and the one after its last
    ends_in_output: bool = False
    fingerprints: dict | None = None  # of the weights, in a forward that is checked for writes


def unit_of(module: nn.Module) -> Unit | None:
    return module.__dict__.get(UNIT_ATTRIBUTE)
