"""Policies that choose which modules to wrap. PyTorch's of the same names are accepted too.

A function is asked twice about each module: with `recurse=True`, whether to look inside it, and afterwards with
`recurse=False`, whether to wrap it. `nonwrapped_numel` counts its parameters that are not wrapped by then.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

__all__ = [
    "CustomPolicy",
    "ModuleWrapPolicy",
    "always_wrap_policy",
    "enable_wrap",
    "lambda_auto_wrap_policy",
    "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy",
    "wrap",
]

Classes = Collection[type[nn.Module]]


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    """Wraps every module."""
    return True


def lambda_auto_wrap_policy(module: nn.Module, recurse: bool, nonwrapped_numel: int, lambda_fn: Callable) -> bool:
    """Wraps the modules for which `lambda_fn` is true."""
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, transformer_layer_cls: Classes
) -> bool:
    """Wraps the instances of the given classes."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    nonwrapped_numel: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Classes | None = None,
    exclude_wrap_modules: Classes | None = None,
) -> bool:
    """Wraps large modules. By default it stays out of `MultiheadAttention`, and never wraps a container."""
    leaves = [nn.MultiheadAttention] if force_leaf_modules is None else force_leaf_modules
    excluded = [nn.ModuleList, nn.ModuleDict] if exclude_wrap_modules is None else exclude_wrap_modules
    return nonwrapped_numel >= min_num_params and not isinstance(module, tuple(leaves if recurse else excluded))


class ModuleWrapPolicy:
    """Wraps the instances of the given classes."""

    def __init__(self, module_classes: Iterable[type[nn.Module]]) -> None:
        self._module_classes = set(module_classes)

    def __call__(self, module: nn.Module, recurse: bool, *args: Any, **kwargs: Any) -> bool:
        return transformer_auto_wrap_policy(module, recurse, 0, self._module_classes)


class CustomPolicy:
    """Wraps a module if `lambda_fn(module)` is True, or a dict of the arguments that differ for that module."""

    def __init__(self, lambda_fn: Callable[[nn.Module], bool | dict[str, Any]]) -> None:
        self._lambda_fn = lambda_fn


def ask(policy: Any, module: nn.Module, recurse: bool, numel: int) -> dict[str, Any] | None:
    """None for no, or else the arguments that differ for the module."""
    if (choose := getattr(policy, "_lambda_fn", None)) is not None:
        answer = recurse or choose(module)
    elif (classes := getattr(policy, "_module_classes", None)) is not None:
        answer = transformer_auto_wrap_policy(module, recurse, numel, classes)
    elif callable(policy):
        answer = bool(policy(module=module, recurse=recurse, nonwrapped_numel=numel))
    else:
        raise TypeError(f"auto_wrap_policy must be a function, ModuleWrapPolicy or CustomPolicy, but is {policy!r}.")
    if not isinstance(answer, bool | dict):
        raise ValueError(f"A CustomPolicy's function must return a bool or a dict, but returned {answer!r}.")
    return (answer or None) if isinstance(answer, dict) else {} if answer else None


_enabled = threading.local()


@contextmanager
def enable_wrap(*, wrapper_cls: Any, **wrapper_kwargs: Any) -> Iterator[None]:
    """Inside this, `wrap` wraps with the given class and arguments."""
    before, _enabled.choice = getattr(_enabled, "choice", None), (wrapper_cls, wrapper_kwargs)
    try:
        yield
    finally:
        _enabled.choice = before


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """The module, wrapped if this is inside `enable_wrap`."""
    if (choice := getattr(_enabled, "choice", None)) is None:
        return module
    return choice[0](module, **{**choice[1], **wrap_overrides})
