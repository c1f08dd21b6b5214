"""The class that a module takes on when it is sharded, and the methods that come with it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule as TorchMarker

from shardwise import _torch
from shardwise.engine.borrowing import stop_watching
from shardwise.engine.module_calls import call_gathered
from shardwise.engine.parameter import Exposure
from shardwise.engine.schedule import schedule_for
from shardwise.engine.tree import tree_of
from shardwise.engine.unit import UNIT_ATTRIBUTE, Unit, unit_of
from shardwise.errors import ShardwiseError


class UnshardHandle:
    """An `unshard` that is under way."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        """Put the gathered parameters on the module. Its next forward does this too."""
        schedule_for(tree_of(self._unit)).finish_unshard(self._unit)


class FSDPModule(TorchMarker):
    """Mixed into a module's class by `fully_shard` and `replicate`.

    PyTorch's class is only a marker, by which other libraries recognize sharded modules; none of its code runs.
    """

    _plain_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)  # slicing a Sequential makes a new one, which is not a unit

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_gathered(self.__dict__[UNIT_ATTRIBUTE], super().__call__, args, kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        for unit in _units(self, recurse=True):
            unit.expose(Exposure.SHARDS)
        return _blank_module, (self._plain_class,), self.__getstate__()

    def _get_name(self) -> str:
        return self._plain_class.__name__  # transformers tells by this whether a model's labels need shifting

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        unit = _unit(self)
        for needed in unit.needs:
            stop_watching(parameter.sharded for parameter in needed.parameters)
            needed.free()
            for bucket in needed.buckets:
                bucket.unlink()
        result = self._plain_class._apply(self, *args, **kwargs)  # type: ignore[arg-type]
        for parameter in unit.parameters:
            parameter.adopt()
        return result

    def to_empty(self: Any, *, device: Any, recurse: bool = True) -> Any:
        """As `nn.Module.to_empty`, but buffers that hold real values keep them; no checkpoint may have those."""
        modules = self.modules() if recurse else [self]
        tables = [_torch.buffer_table(module) for module in modules]
        real = [(table, name, b) for table in tables for name, b in table.items() if b is not None and not b.is_meta]
        self._plain_class.to_empty(self, device=device, recurse=recurse)
        for table, name, buffer in real:
            table[name] = buffer.to(device)
        return self

    def reshard(self) -> None:
        """Free this module's gathered parameters and put the shards back. Not recursive."""
        _unit(self).free()

    @_torch.never_compile
    def unshard(self, async_op: bool = False) -> UnshardHandle | None:  # type: ignore[override]
        """Gather this module's parameters until its next forward or `reshard`. Not recursive.

        Outside a forward or backward, all ranks must call it.
        """
        unit = _unit(self)
        schedule_for(tree_of(unit)).unshard(unit)
        handle = UnshardHandle(unit)
        if async_op:
            return handle
        handle.wait()
        return None

    def reset_iter_state(self) -> None:
        """Give up a step that raised, with any gradients that were not yet synchronized. Call it on the root."""
        unit = _unit(self)
        if unit.is_root is False:
            raise ShardwiseError(f"reset_iter_state was called on {unit.name}; call it on the root module.")
        if unit.tree is not None:
            schedule_for(unit.tree).calls.abort()
            for member in unit.tree.units:
                member.free()
                for bucket in member.buckets:
                    bucket.gradients.clear()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While false, each rank adds up whole gradients by itself; the next synchronized backward reduces them."""
        for unit in _units(self, recurse):
            unit.options.reduces = unit.options.all_reduces = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While false, gradients are reduced within each replica but not yet across replicas."""
        for unit in _units(self, recurse):
            unit.options.all_reduces = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change the `reshard_after_forward` argument of `fully_shard`."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward should be a bool here, but is {reshard_after_forward!r}.")
        for unit in _units(self, recurse):
            unit.options.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """While false, the next forward reuses the gathered parameters, unless the shards have changed."""
        for unit in _units(self, recurse):
            unit.options.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: list[Any]) -> None:
        """Gather `modules` while this one runs forward, in place of those that came next last time."""
        _unit(self).options.forward_prefetch = [_unit(module) for module in modules]

    def set_modules_to_backward_prefetch(self, modules: list[Any]) -> None:
        """Gather `modules` while this one runs backward, in place of those that ran forward before it."""
        _unit(self).options.backward_prefetch = [_unit(module) for module in modules]

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """False promises that this module's backward never reads its parameters, as for an embedding."""
        _unit(self).options.unshard_in_backward = unshard_in_backward

    def set_static_graph(self, static_graph: bool) -> None:
        """On the root: promise that all ranks run the same modules in the same order, so they need not confer."""
        _unit(self).options.static_graph = static_graph

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide this module's summed gradients by `factor` instead of by the number of ranks."""
        if not factor > 0:
            raise ValueError(f"The divide factor must be positive, but is {factor}.")
        _unit(self).options.divide_factor = factor

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gather with `comm`, an object with PyTorch's `AllGather` interface."""
        _unit(self).options.all_gather = comm
        _unit(self).unbind()

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Reduce with `comm`, an object with PyTorch's `ReduceScatter` interface. It is always asked for a sum."""
        _unit(self).options.reduce_scatter = comm
        _unit(self).unbind()

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        """Call `hook` on each flat buffer of reduced gradient shards, on `stream` if given. It may change them."""
        _unit(self).options.all_reduce_hook = hook if stream is None else functools.partial(_on_stream, hook, stream)

    def set_post_optim_event(self, event: Any) -> None:
        """Makes the current stream, which gathers follow, wait for `event`."""
        if (device := _unit(self).device).type != "cpu":
            torch.accelerator.current_stream(device).wait_event(event)

    # These tune PyTorch's own buffers, streams and groups. They change no result, and do nothing here.

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Does nothing: every backward finishes its own reductions."""

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Does nothing: collectives here only ever sum."""

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """Does nothing: ranks may always use different parameters."""

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        """Does nothing."""

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Does nothing."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Does nothing."""

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Does nothing."""

    def set_unshard_in_current_stream(self, unshard_in_current_stream: bool, *, recurse: bool = True) -> None:
        """Does nothing."""

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Does nothing."""

    def _get_fsdp_state(self) -> Any:
        raise ShardwiseError(
            "This module is sharded by shardwise, but one of PyTorch's FSDP functions was called on it. "
            "Import that function from shardwise too."
        )


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported on a module that shardwise has sharded. Remove the call.")


# A method that a newer PyTorch adds to the marker would otherwise run PyTorch's code.
for _name in vars(TorchMarker).keys() - vars(FSDPModule).keys():
    if isinstance(vars(TorchMarker)[_name], FunctionType):
        setattr(FSDPModule, _name, staticmethod(functools.partial(_refuse, _name)))


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat calls of a method like calls of `forward`. Does nothing if `module` is not sharded."""
    if unit_of(module) is None:
        return
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} does not have a method {method_name}.")
    method = getattr(module, method_name)
    is_own = getattr(method, "__self__", None) is module

    @functools.wraps(method.__func__ if is_own else method)
    def gathered(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Bound anew in each call, so that a deep copy runs on its own weights.
        return call_gathered(_unit(self), MethodType(method.__func__, self) if is_own else method, args, kwargs)

    module.__dict__[method_name] = MethodType(gathered, module)


def share_comm_ctx(modules: list[Any]) -> None:
    """Does nothing more than check its argument: models on the same ranks always share streams and buffers."""
    for module in modules:
        _unit(module)


def check_can_become_unit(modules: Iterable[Any], function: str) -> None:
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"{function} takes a module or a list of modules, but got {type(module).__name__}.")
        if isinstance(module, TorchMarker):
            raise ValueError(f"This {type(module).__name__} is already sharded or replicated; do that only once.")
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and not has_forward(module):
            raise ValueError(
                f"{function} does not support containers that do not implement forward, such as this "
                f"{type(module).__name__}. Apply it to each module inside."
            )


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def become_unit(unit: Unit) -> None:
    for module in unit.modules:
        module.__dict__[UNIT_ATTRIBUTE] = unit
        module.__class__ = _sharded_class(module.__class__)  # type: ignore[arg-type]
        if callable(getattr(type(module), "generate", None)):
            register_fsdp_forward_method(module, "generate")


@functools.cache
def _sharded_class(plain: Any) -> Any:
    # Transformers looks models up by the printed form of their class, so that stays the same.
    members = {"_plain_class": plain, "__module__": plain.__module__, "__qualname__": plain.__qualname__}
    return type(plain)(f"FSDP{plain.__name__}", (FSDPModule, plain), members)


def _blank_module(plain: Any) -> Any:
    return object.__new__(_sharded_class(plain))


def _unit(module: Any) -> Unit:
    if not isinstance(module, nn.Module) or (unit := unit_of(module)) is None:
        raise ValueError(f"Expected a module that shardwise has sharded, but got a {type(module).__name__}.")
    return unit


def _units(module: Any, recurse: bool) -> Iterator[Unit]:
    return filter(None, map(unit_of, module.modules() if recurse else [module]))


def _on_stream(hook: Callable[[Tensor], None], stream: Any, reduced: Tensor) -> None:
    current = torch.accelerator.current_stream(reduced.device)
    stream.wait_event(current.record_event())
    with stream:
        hook(reduced)
    current.wait_stream(stream)
