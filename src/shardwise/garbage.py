"""Keeping Python's garbage collector out of work that makes many objects and little garbage.

A full collection walks all that PyTorch has imported, which takes a fifth of a second.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def collections_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_all(names: Iterable[str]) -> None:
    """For the start of a process. What the libraries make is left out of later collections too."""
    with collections_paused():
        for name in names:
            import_module(name)
        gc.freeze()
