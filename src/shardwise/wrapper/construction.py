"""Turning the wrapper class's arguments into units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.broadcast import broadcast_if_alike
from shardwise.engine.claiming import managed_parameters_of
from shardwise.engine.module import check_can_become_unit, has_forward
from shardwise.engine.sharding import shard_unit
from shardwise.engine.unit import WRAPPED_ATTRIBUTE, Options, Unit, unit_of
from shardwise.mesh import DataMesh, device_of
from shardwise.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from shardwise.wrapper.meshes import choose_mesh
from shardwise.wrapper.options import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy, ours
from shardwise.wrapper.wrap import ask

_FREES_AFTER_FORWARD = (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD)
_PLACE_ARGUMENTS = ("sharding_strategy", "process_group", "device_mesh", "device_id")


@dataclass(frozen=True)
class Recipe:
    """One wrapper's arguments, checked. The wrappers that a policy adds share it."""

    arguments: dict[str, Any]
    strategy: ShardingStrategy
    mesh: DataMesh
    precision: MixedPrecision
    offload: CPUOffload
    ignored_modules: frozenset[nn.Module]
    ignored_parameters: frozenset[Tensor]
    output_dtype: torch.dtype | None = None
    materialized: dict[Tensor, Tensor] = field(default_factory=dict)  # by meta parameter, so that ties last

    def changed(self, module: nn.Module, overrides: dict[str, Any]) -> "Recipe":
        if unknown := overrides.keys() - self.arguments.keys():
            raise TypeError(f"The wrap policy gave {sorted(unknown)}, which FullyShardedDataParallel does not take.")
        mesh = None if overrides.keys() & set(_PLACE_ARGUMENTS) else self.mesh
        return replace(read_arguments(module, {**self.arguments, **overrides}, mesh), materialized=self.materialized)


def read_arguments(module: nn.Module, arguments: dict[str, Any], mesh: DataMesh | None = None) -> Recipe:
    check_can_become_unit([module], "FullyShardedDataParallel")
    strategy = ours(ShardingStrategy, arguments["sharding_strategy"], "sharding_strategy")
    precision = ours(MixedPrecision, arguments["mixed_precision"], "mixed_precision")
    offload = ours(CPUOffload, arguments["cpu_offload"], "cpu_offload")
    ours(BackwardPrefetch, arguments["backward_prefetch"], "backward_prefetch")
    if precision.keep_low_precision_grads:
        raise ValueError(
            "keep_low_precision_grads is not supported: a gradient has its parameter's type. "
            "Leave it out, or convert the model itself."
        )
    ignored = [*(arguments["ignored_modules"] or ()), *(arguments["ignored_states"] or ())]
    if strays := [item for item in ignored if not isinstance(item, nn.Module | nn.Parameter)]:
        raise TypeError(f"Only modules and parameters can be ignored, not a {type(strays[0]).__name__}.")
    modules = frozenset(inner for item in ignored if isinstance(item, nn.Module) for inner in item.modules())
    parameters = [item for item in ignored if isinstance(item, Tensor)]
    parameters += [parameter for inner in modules for parameter in inner.parameters(recurse=False)]
    mesh = mesh or choose_mesh(module, strategy, *(arguments[name] for name in _PLACE_ARGUMENTS[1:]))
    arguments = {**arguments, "ignored_modules": None, "ignored_states": ignored}  # they may have been iterators
    return Recipe(arguments, strategy, mesh, precision, offload, modules, frozenset(parameters))


def wrap_children(module: nn.Module, recipe: Recipe, wrap: Callable[[nn.Module, Recipe], nn.Module]) -> None:
    """Replace the modules that the policy chooses with their wrappers, innermost first."""
    policy, wrappers = recipe.arguments["auto_wrap_policy"], {}

    def visit(parent: nn.Module) -> None:
        if ask(policy, parent, True, _unwrapped_numel(parent, recipe)) is None:
            return
        for name, child in list(_torch.child_table(parent).items()):
            if child is None:
                continue
            if child not in wrappers and _is_open(child, recipe):
                visit(child)
                own = _recipe_for(child, recipe, ask(policy, child, False, _unwrapped_numel(child, recipe)))
                wrappers[child] = wrap(child, own) if own and has_forward(child) else child
            _torch.child_table(parent)[name] = wrappers.get(child, child)

    if policy is not None:
        visit(module)


def make_unit(module: nn.Module, recipe: Recipe) -> Unit:
    """Shard what no inner wrapper has, after giving it memory and the first rank's values as asked."""
    own = list(_own_modules(module, recipe))
    _materialize(own, recipe)
    if recipe.arguments["sync_module_states"]:
        parameters = [entry for inner in own for entry in _unclaimed(inner, recipe).items()]
        buffers = [entry for inner in own for entry in inner.named_buffers(recurse=False)]
        broadcast_if_alike([*parameters, *buffers], recipe.mesh.without_sharding())
    precision, offload = recipe.precision, CPUOffloadPolicy() if recipe.offload.offload_params else OffloadPolicy()
    casts = precision.cast_forward_inputs or precision.cast_root_forward_inputs
    reduce_dtype = precision.reduce_dtype or precision.param_dtype
    policy = MixedPrecisionPolicy(precision.param_dtype, reduce_dtype, recipe.output_dtype, casts)
    options = Options(reshard_after_forward=None if recipe.strategy in _FREES_AFTER_FORWARD else False)
    unit = Unit([module], recipe.mesh, options, policy, offload)
    shard_unit(unit, lambda _: (recipe.mesh, 0), recipe.ignored_parameters, recipe.ignored_modules)
    return unit


def cast_buffers(unit: Unit, precision: MixedPrecision) -> dict[tuple[nn.Module, str], torch.dtype]:
    """Gives the types that the buffers had."""
    before = {}
    for module in unit.managed_modules if precision.buffer_dtype else ():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and not _torch.keeps_running_statistics(module):
                before[module, name] = buffer.dtype
    for module, name in before:
        buffer = _torch.buffer_table(module)[name]
        buffer.data = buffer.to(precision.buffer_dtype)  # in place, so that tied buffers stay tied
    return before


def _recipe_for(module: nn.Module, recipe: Recipe, overrides: dict[str, Any] | None) -> Recipe | None:
    precision = recipe.precision
    is_exempt = isinstance(module, tuple(precision._module_classes_to_ignore))
    # The engine already keeps a batch norm with running statistics in full precision.
    if precision.param_dtype and is_exempt and not _torch.keeps_running_statistics(module):
        full = MixedPrecision(next((p.dtype for p in module.parameters()), torch.float32), cast_forward_inputs=True)
        return replace(recipe, precision=full, output_dtype=precision.param_dtype)
    return None if overrides is None else recipe.changed(module, overrides) if overrides else recipe


def _is_open(module: nn.Module, recipe: Recipe) -> bool:
    is_taken = unit_of(module) is not None or WRAPPED_ATTRIBUTE in _torch.child_table(module)
    return not is_taken and module not in recipe.ignored_modules


def _own_modules(module: nn.Module, recipe: Recipe) -> Iterator[nn.Module]:
    """Parents come before their children."""
    yield module
    for child in module.children():
        if _is_open(child, recipe):
            yield from _own_modules(child, recipe)


def _unclaimed(module: nn.Module, recipe: Recipe) -> dict[str, Tensor]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    taken = managed_parameters_of(module)
    return {name: p for name, p in named if name not in taken and p not in recipe.ignored_parameters}


def _unwrapped_numel(module: nn.Module, recipe: Recipe) -> int:
    parameters = {
        parameter for inner in _own_modules(module, recipe) for parameter in _unclaimed(inner, recipe).values()
    }
    return sum(parameter.numel() for parameter in parameters)


def _materialize(modules: list[nn.Module], recipe: Recipe) -> None:
    originals = {module: _unclaimed(module, recipe) for module in modules}
    tensors = {module: [*named.values(), *module.buffers(recurse=False)] for module, named in originals.items()}
    for module in [module for module, own in tensors.items() if any(tensor.is_meta for tensor in own)]:
        on_meta = {name: parameter for name, parameter in originals[module].items() if parameter.is_meta}
        if initialize := recipe.arguments["param_init_fn"]:
            initialize(module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            module.to_empty(device=device_of(recipe.mesh.mesh), recurse=False)
            with torch.no_grad():
                reset()
        else:
            raise ValueError(
                f"A {type(module).__name__} is on the meta device and has no reset_parameters. Pass a param_init_fn."
            )
        table = _torch.parameter_table(module)
        for name, original in on_meta.items():
            if not isinstance(original, DTensor):  # `to_empty` changes those in place
                table[name] = recipe.materialized.setdefault(original, table[name])
