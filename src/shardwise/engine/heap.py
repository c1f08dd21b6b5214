"""Keeping the CPU memory that one step frees for the next."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 512 << 20
LARGEST_HEAP_BLOCK_BYTES = 32 << 20  # the most that glibc allows, and where its own adaptive limit ends up


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations and gradients back to the system.

    Faulting the same pages in again takes about 7% of a step. A user's own allocator settings are left alone.
    """
    is_tuned = any(name.startswith("MALLOC_") and name.endswith("_THRESHOLD_") for name in os.environ)
    if (
        platform.libc_ver()[0] == "glibc"
        and not is_tuned
        and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", "")
    ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK_BYTES)  # setting the other would freeze this one
        libc.mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)
