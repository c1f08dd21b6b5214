"""`FullyShardedDataParallel`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise import _torch
from shardwise.engine.unit import WRAPPED_ATTRIBUTE, unit_of
from shardwise.optim import clip_grad_norm_
from shardwise.wrapper.construction import Recipe, cast_buffers, make_unit, read_arguments, wrap_children
from shardwise.wrapper.options import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from shardwise.wrapper.state import WrapperState
from shardwise.wrapper.summoning import summoned


class FullyShardedDataParallel(WrapperState):
    """Shards a module as `fully_shard` does, and stands in for it. Make the optimizer afterwards.

    Args:
        module: The module. What no inner wrapper holds becomes one unit.
        process_group: The ranks to shard over, or a (shard, replicate) pair for a hybrid strategy; by default all.
        sharding_strategy: By default `FULL_SHARD`.
        cpu_offload: `CPUOffload(offload_params=True)` keeps the shards on the CPU.
        auto_wrap_policy: Chooses inner modules to wrap too. See `shardwise.wrapper.wrap`.
        backward_prefetch: Makes no difference, like `forward_prefetch` and `limit_all_gathers`: the next unit is
            always gathered ahead, and no more.
        mixed_precision: The types to compute, reduce and keep buffers in.
        ignored_modules: Modules to leave as they are: not sharded, moved or averaged.
        param_init_fn: Called on each module that has tensors on the meta device, to give them memory and values. By
            default `to_empty` and `reset_parameters` do that.
        device_id: The device to compute on; by default the current GPU, or else the CPU.
        sync_module_states: Start from the first rank's parameters and buffers.
        use_orig_params: Makes no difference: the parameters always keep their names and shapes, as DTensors.
        ignored_states: Modules or parameters to leave as they are.
        device_mesh: In place of `process_group`: a 1D mesh, or a (replicate, shard) one for a hybrid strategy.
    """

    def __init__(
        self,
        module: nn.Module,
        process_group: Any = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: CPUOffload | None = None,
        auto_wrap_policy: Any = None,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        mixed_precision: MixedPrecision | None = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        device_id: int | torch.device | None = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Iterable[nn.Parameter] | Iterable[nn.Module] | None = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "module", "__class__")}
        recipe = read_arguments(module, arguments)
        wrap_children(module, recipe, lambda child, own: object.__new__(FullyShardedDataParallel)._wrap(child, own))
        self._wrap(module, recipe)
        for inner in self.fsdp_modules(module):
            casts = inner.mixed_precision.cast_forward_inputs
            inner._unit.precision, inner._is_nested = replace(inner._unit.precision, cast_forward_inputs=casts), True

    def _wrap(self, module: nn.Module, recipe: Recipe) -> "FullyShardedDataParallel":
        super().__init__()
        self._unit = make_unit(module, recipe)
        self._buffer_dtypes = cast_buffers(self._unit, recipe.precision)
        self.sharding_strategy, self.mixed_precision, self.cpu_offload = (
            recipe.strategy,
            recipe.precision,
            recipe.offload,
        )
        self.add_module(WRAPPED_ATTRIBUTE, module)
        self.training, self._is_nested = module.training, False
        return self

    @property
    def module(self) -> nn.Module:
        """The wrapped module."""
        return _torch.child_table(self)[WRAPPED_ATTRIBUTE]  # type: ignore[return-value]

    @property
    def process_group(self) -> Any:
        return self._unit.mesh.groups[-1]

    @property
    def rank(self) -> int:
        return self.process_group.rank()

    @property
    def world_size(self) -> int:
        return self.process_group.size()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_is_nested" not in vars(self):  # the last thing that `_wrap` sets
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def check_is_root(self) -> bool:
        """Whether no other wrapper holds this one."""
        return not self._is_nested

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list["FullyShardedDataParallel"]:
        """The wrappers in `module`, itself included."""
        found = [inner for inner in module.modules() if isinstance(inner, FullyShardedDataParallel)]
        return [wrapper for wrapper in found if wrapper.check_is_root() or not root_only]

    def to_empty(self, *, device: Any, recurse: bool = True) -> "FullyShardedDataParallel":
        if recurse:
            self.module.to_empty(device=device)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "FullyShardedDataParallel":
        """As `nn.Module.apply`, with each unit's parameters whole in their turn."""
        with self.summon_full_params(self, recurse=False):
            return super().apply(fn)

    @staticmethod
    @contextmanager
    def summon_full_params(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> Iterator[None]:
        """Inside this, the parameters are whole, in their stored type. All ranks must enter it.

        Args:
            module: A wrapper, or a module that holds some.
            recurse: Include the inner wrappers.
            writeback: Keep the changes that are made inside; each rank keeps those to its own shard.
            rank0_only: The other ranks keep their shards. It needs `writeback=False`.
            offload_to_cpu: Put the whole parameters on the CPU.
            with_grads: Gather the gradients too.
        """
        wrappers = FullyShardedDataParallel.fsdp_modules(module)
        inner = (
            {nested for wrapper in wrappers for nested in wrapper.fsdp_modules(wrapper.module)} if not recurse else ()
        )
        with summoned(
            [wrapper._unit for wrapper in wrappers if wrapper not in inner],
            writes_back=writeback,
            first_only=rank0_only,
            on_cpu=offload_to_cpu,
            with_gradients=with_grads,
        ):
            yield

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self._named(super().named_parameters(*args, **kwargs))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self._named(super().named_buffers(*args, **kwargs))

    def _named(self, pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Inside `summon_full_params`, names are the plain model's."""
        if not self._unit.set_aside:
            return pairs
        return ((name.replace(f"{WRAPPED_ATTRIBUTE}.", ""), tensor) for name, tensor in pairs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards inside this only add up each rank's own gradients. The next one outside reduces them all."""
        options = [unit.options for unit in filter(None, map(unit_of, self.modules()))]
        before = [each.reduces for each in options]
        for each in options:
            each.reduces = False
        try:
            yield
        finally:
            for each, reduces in zip(options, before, strict=True):
                each.reduces = reduces

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm. All ranks must call it."""
        if self._is_nested:
            raise RuntimeError("Call clip_grad_norm_ on the outermost wrapper, so that all gradients count.")
        return clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def register_comm_hook(self, state: object, hook: Callable[[object, Tensor, Tensor], Any]) -> None:
        """Reduce with `hook(state, flat_gradient, output)`, which puts this rank's part of the mean in `output`."""
        units = [wrapper._unit for wrapper in self.fsdp_modules(self)]
        if any(unit.mesh.shard_group is None or unit.mesh.replica_groups for unit in units):
            raise NotImplementedError(
                "A communication hook needs FULL_SHARD or SHARD_GRAD_OP over several ranks. "
                "To send gradients in a smaller type, use MixedPrecision(reduce_dtype=...)."
            )
        for unit in units:
            unit.options.reduce_scatter, unit.options.divide_factor = _HookAsCollective(state, hook), 1
            unit.unbind()


class _HookAsCollective:
    allocate = staticmethod(torch.empty)

    def __init__(self, state: object, hook: Callable[[object, Tensor, Tensor], Any]) -> None:
        self._state, self._hook = state, hook

    def __call__(self, output: Tensor, gradient: Tensor, *_: Any, **__: Any) -> None:
        self._hook(self._state, gradient, output)
