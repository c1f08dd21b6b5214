"""Memory that the ranks of one host share."""

import ctypes
import os
import secrets
from collections.abc import Callable
from typing import Any

import torch

Share = Callable[[Any], list[Any]]  # takes this rank's JSON value and returns every rank's
_MFD_CLOEXEC = 1


class NoSharedMemory(Exception):
    """The ranks cannot share memory. The message completes "because ..."."""


def create_segment(nbytes: int, share: Share, is_first: bool) -> torch.UntypedStorage:
    """Zeroed memory that all ranks map. Every rank calls this, and all succeed or all raise.

    The file behind it has no name and no size cap, only this user can open it, and it vanishes with its last
    mapping, however the processes end.
    """
    nbytes, descriptor, offer, problem = max(nbytes, 1), None, None, None
    try:
        if is_first:
            try:
                name = f"shardwise-{secrets.token_hex(8)}"
                descriptor = _create_memory_file(name)
                os.fchmod(descriptor, 0o600)
                os.ftruncate(descriptor, nbytes)
                offer = [f"/proc/{os.getpid()}/fd/{descriptor}", name]
            except (AttributeError, OSError) as error:
                problem = f"anonymous shared memory is not available ({error})"
        if offer := share(offer)[0]:
            try:
                storage = _map(offer[0], offer[1], nbytes)
            except (OSError, RuntimeError) as error:
                problem = f"the ranks are not processes of one user on one host ({error})"
        if problems := [found for found in share(problem) if found]:
            raise NoSharedMemory(problems[0])
        return storage
    finally:
        if descriptor is not None:
            os.close(descriptor)


def tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _create_memory_file(name: str) -> int:
    """Through libc, because portable builds of Python leave out `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(path: str, name: str, nbytes: int) -> torch.UntypedStorage:
    # On another host or in another container, the same path may lead to a stranger's file.
    if name not in os.readlink(path):
        raise OSError(f"{path} is another file here")
    return torch.UntypedStorage.from_file(path, shared=True, nbytes=nbytes)  # type: ignore[return-value]
