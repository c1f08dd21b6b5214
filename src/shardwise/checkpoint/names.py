"""Parameters' names as the plain model has them, whatever has wrapped it since."""

from collections.abc import Iterable

from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.unit import WRAPPED_ATTRIBUTE

_WRAPPERS_ATTRIBUTES = {WRAPPED_ATTRIBUTE, "_checkpoint_wrapped_module", "_orig_mod"}


def plain_name(model: nn.Module, name: str) -> str:
    kept, at, parts = [], model, name.split(".")
    if "module" not in parts and _WRAPPERS_ATTRIBUTES.isdisjoint(parts):
        return name
    for part in parts:
        if part not in _WRAPPERS_ATTRIBUTES and not (part == "module" and _torch.is_data_parallel_wrapper(at)):
            kept.append(part)
        at = getattr(at, part, None)  # type: ignore[assignment]
    return ".".join(kept)


def parameter_names(model: nn.Module) -> dict[Tensor, str]:
    return {parameter: plain_name(model, name) for name, parameter in model.named_parameters()}


def prefixes_of(model: nn.Module, modules: Iterable[nn.Module]) -> tuple[str, ...]:
    prefixes = {module: f"{plain_name(model, name)}.".lstrip(".") for name, module in model.named_modules()}
    if strays := [module for module in modules if module not in prefixes]:
        raise ValueError(f"submodules holds a {type(strays[0]).__name__} that is not part of the model.")
    return tuple(prefixes[module] for module in modules)


def listed(names: Iterable[object]) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(f"'{name}'" for name in names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
