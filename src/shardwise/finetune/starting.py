"""The command's start, where importing the libraries takes longer than all else before a first step."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from shardwise.finetune.request import Request
from shardwise.garbage import import_all

if TYPE_CHECKING:
    from shardwise.launcher import RankPool

LIBRARIES = ("shardwise.finetune.run", "transformers.modeling_utils", "transformers.models.auto.modeling_auto")


@contextmanager
def started(request: Request) -> Iterator["RankPool | None"]:
    """Imports the libraries. Gives the job's ranks, unless torchrun has started them or this process is not new."""
    if "torch" in sys.modules:
        yield None
        return
    _ask_for_huge_pages()
    import_all(["torch"])
    with (None if "RANK" in os.environ else _start_ranks(request)) or nullcontext() as pool:
        import_all(LIBRARIES)
        yield pool


def _ask_for_huge_pages() -> None:
    """A vocabulary's gradients are mapped anew in each step. In small pages, that can be 40% of a step on the CPU.

    PyTorch reads the variable once, so this must come before its import.
    """
    if os.path.exists("/sys/kernel/mm/transparent_hugepage/enabled"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _start_ranks(request: Request) -> "RankPool | None":
    """Forks have nothing left to import. But they cannot use a GPU, so there the ranks import while we do."""
    import torch

    from shardwise.launcher import RankPool, check_ranks, default_ranks
    from shardwise.mesh import default_device_type

    device = request.device or default_device_type()
    try:
        check_ranks(ranks := request.ranks_or(default_ranks(device)), device)
    except ValueError:  # the job will be refused
        return None
    if forks := sys.platform == "linux" and not torch.cuda.is_available():
        import_all(LIBRARIES)
    return RankPool(ranks, device, libraries=LIBRARIES, forks=forks)
