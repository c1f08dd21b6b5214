"""Turning a module tree's unclaimed parameters into a unit's shards."""

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _torch
from shardwise.channel.watch import job_watch
from shardwise.engine.parameter import ManagedParameter, Site
from shardwise.engine.promotion import narrow_promoted_inputs
from shardwise.engine.replaced import note_replaced
from shardwise.engine.unit import Unit, unit_of
from shardwise.mesh import DataMesh, job_table

PARAMETERS_ATTRIBUTE = "_shardwise_parameters"

Cut = Callable[[nn.Parameter], tuple[DataMesh, int]]


def claim(unit: Unit, cut: Cut, ignored: Collection[nn.Parameter], ignored_modules: Collection[nn.Module] = ()) -> None:
    """Shard what no earlier unit manages. If this raises, the model is unchanged."""
    visits = [visit for module in unit.modules for visit in _walk(module, "")]
    left_out = {inner for module in ignored_modules for inner in module.modules()}
    unit.managed_modules = list(dict.fromkeys(module for _, module in visits if module not in left_out))
    ignored_ids, found = {id(parameter) for parameter in ignored}, []
    for name, original, sites in _find_parameters(visits):
        if id(original) in ignored_ids:
            unit.ignored_sites += sites
        else:
            found.append((name, original, sites))
    # A weight tied across units stays an ordinary parameter in the later unit's module until we get there.
    successors = job_table().setdefault("successors", WeakIdKeyDictionary())

    managed = []
    for name, original, sites in found:
        parameter = _already_managed(original, sites, successors)
        if parameter is None:
            try:
                parameter = ManagedParameter(unit, name, original, *cut(original))
            except ValueError as error:
                raise ValueError(f"Cannot shard '{name}' of {unit.name}: {error}.") from None
        else:
            _check_sharing(unit, parameter.unit, name)
        managed.append(parameter)

    for (name, original, sites), parameter in zip(found, managed, strict=True):
        if parameter.unit is unit:
            unit.parameters.append(parameter)
            successors[original] = weakref.ref(parameter)
            note_replaced(original, f"'{name}' of {unit.name}")
        else:
            parameter.unit.unbind()  # it gains a site
            if parameter.unit not in unit.needs:
                unit.needs.append(parameter.unit)
        for site in sites:
            _attach(parameter, *site)
    for buffer in buffers_of(unit):
        if buffer.device != unit.device and not buffer.is_meta:
            buffer.data = buffer.to(unit.device)  # in place, so that tied buffers stay tied
    narrow_promoted_inputs(unit)
    job_watch()  # from here on, a rank that stays away can say where it is


def buffers_of(unit: Unit) -> list[Tensor]:
    tables = filter(None, map(_torch.buffer_table, unit.managed_modules))
    buffers = (buffer for table in tables for buffer in table.values())
    return list({id(buffer): buffer for buffer in buffers if buffer is not None}.values())


def managed_parameters_of(module: nn.Module) -> dict[str, ManagedParameter]:
    """The module's own managed parameters, by attribute."""
    return module.__dict__.get(PARAMETERS_ATTRIBUTE, {})


def _walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Each use of each module, in the order of `parameters()`, leaving out other units."""
    yield prefix, module
    for name, child in _torch.child_table(module).items():
        if child is not None and unit_of(child) is None:
            yield from _walk(child, f"{prefix}{name}.")


def _find_parameters(visits: list[tuple[str, nn.Module]]) -> list[tuple[str, nn.Parameter, list[Site]]]:
    found: dict[int, tuple[str, nn.Parameter, list[Site]]] = {}
    for prefix, module in visits:
        for attribute, parameter in _torch.parameter_table(module).items():
            if isinstance(parameter, nn.UninitializedParameter):
                raise ValueError(f"'{prefix}{attribute}' has no shape yet. Run the model once before sharding it.")
            if parameter is not None:
                found.setdefault(id(parameter), (prefix + attribute, parameter, []))[2].append((module, attribute))
    return list(found.values())


def _already_managed(original: nn.Parameter, sites: list[Site], successors: Any) -> ManagedParameter | None:
    for module, attribute in sites:
        if parameter := managed_parameters_of(module).get(attribute):
            return parameter
    return successors[original]() if original in successors else None


def _check_sharing(unit: Unit, owner: Unit, name: str) -> None:
    if unit.modules[0] in owner.managed_modules:
        raise ValueError(
            f"This {unit.name} is part of a {owner.name} that is already sharded. Shard the inner modules first."
        )
    if owner.precision.param_dtype != unit.precision.param_dtype or owner.mesh.ranks != unit.mesh.ranks:
        raise ValueError(
            f"'{name}' of {unit.name} is tied to a parameter of {owner.name}, which has another mesh or param_dtype. "
            "Give both the same, or shard them together as a list."
        )


def _attach(parameter: ManagedParameter, module: nn.Module, attribute: str) -> None:
    if PARAMETERS_ATTRIBUTE not in module.__dict__:
        module.__dict__[PARAMETERS_ATTRIBUTE] = {}
        module.register_state_dict_pre_hook(_before_saving)
        module.register_load_state_dict_pre_hook(_before_loading)
        module.register_load_state_dict_post_hook(_after_loading)
        if isinstance(module, nn.RNNBase):
            module.__dict__["flatten_parameters"] = _leave_in_place
    managed_parameters_of(module)[attribute] = parameter
    parameter.add_site(module, attribute)


def _leave_in_place() -> None:
    """A recurrent layer on a GPU would move its gathered weights to a buffer of its own, which no gather fills."""


def _before_saving(module: nn.Module, *_: Any) -> None:
    for parameter in managed_parameters_of(module).values():
        if parameter.unit.pinned:
            parameter.unit.free()


def _before_loading(module: nn.Module, *_: Any) -> None:
    for unit in {parameter.unit for parameter in managed_parameters_of(module).values()}:
        unit.free()


def _after_loading(module: nn.Module, *_: Any) -> None:
    for parameter in managed_parameters_of(module).values():
        if parameter.is_replaced() or torch.__future__.get_swap_module_params_on_conversion():
            parameter.adopt()
