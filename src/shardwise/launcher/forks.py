"""A rank that is a fork of its parent, and so has no libraries left to import."""

import atexit
import os
import subprocess
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess

import torch

from shardwise.launcher.rank import serve


class Fork(ForkProcess):
    """With the methods of `Popen` that a pool uses. `parents` are the other ends of this and earlier ranks' sockets."""

    def __init__(self, descriptor: int, parents: Sequence[Connection], environment: Mapping[str, str]) -> None:
        super().__init__(target=_become_rank, args=(descriptor, parents, environment))
        self.start()

    def poll(self) -> int | None:
        return self.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout or 0)
        return self.exitcode

    def send_signal(self, number: int) -> None:
        if self.pid and self.exitcode is None:
            os.kill(self.pid, number)


def _become_rank(descriptor: int, parents: Sequence[Connection], environment: Mapping[str, str]) -> None:
    for connection in parents:
        connection.close()  # or no rank would see the parent close them
    os.environ.update(environment)
    if (threads := environment["OMP_NUM_THREADS"]).isdecimal():
        torch.set_num_threads(int(threads))
    # The parent's exit handlers are not ours, and in early releases of Python 3.12 a fork runs none.
    atexit._clear()
    serve(descriptor)
    atexit._run_exitfuncs()
