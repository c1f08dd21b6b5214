"""Importing large libraries at the start of a process."""

import gc
from collections.abc import Iterable
from importlib import import_module


def import_all(names: Iterable[str]) -> None:
    """What they make lasts, so the garbage collector would walk it in vain, now and in each later collection."""
    gc.disable()
    try:
        for name in names:
            import_module(name)
        gc.freeze()
    finally:
        gc.enable()
