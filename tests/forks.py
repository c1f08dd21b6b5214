"""Starts Python processes in a blink, as forks of a server that has imported the libraries and done nothing else.

Within `quick_starts`, `subprocess` gives a fork for each command that begins with `sys.executable`. It is a real child,
with its own environment, files, seeds, signals and exit, and it starts its own children in the same way. It imports
shardwise itself. A test of what a new interpreter does, or has imported, must stay outside.
`SHARDWISE_TEST_FORKS=0` starts new interpreters everywhere, and 1 forks even on a machine with a GPU.

Run as a program, this takes Python's arguments, and only the children are forks.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import itertools
import os
import pickle
import pkgutil
import re
import runpy
import socket
import subprocess
import sys
import time
import types
from typing import NamedTuple
from unittest import mock

# What every rank imports, and then what those of some tests do.
TORCH = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.run", "torch.distributed.tensor"]
OTHERS = ["pytest", "transformers.modeling_utils", "transformers.models.auto.modeling_auto", "peft"]
_SET_CHILD_SUBREAPER, _MESSAGE_BYTES, _MOST_FILES = 36, 1 << 20, 16
_FORK_EXEC = "subprocess._fork_exec"

_servers = []
_turns = itertools.count()


class Start(NamedTuple):
    arguments: list[str]
    environment: dict[bytes, bytes]
    folder: str
    descriptors: list[int]  # the numbers that the files sent with it are to have
    has_own_session: bool


def is_wanted():
    """By default not with a GPU, which a fork cannot use if a library touched it while being imported."""
    import torch

    default = sys.platform == "linux" and not torch.cuda.is_available()
    return os.environ.get("SHARDWISE_TEST_FORKS", str(int(default))) == "1"


def python_command(*libraries):
    """For where a shell starts Python. `libraries` are what the children will import besides PyTorch."""
    return [sys.executable, __file__, ",".join([*TORCH, *libraries])] if is_wanted() else [sys.executable]


@contextlib.contextmanager
def quick_starts():
    if not is_wanted():
        yield
        return
    while len(_servers) < 2:  # they take turns, so that ranks differ in their hashes and addresses as real ones do
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [*python_command(*OTHERS), "--serve", str(theirs.fileno())]
            _servers.append((ours, subprocess.Popen(command, pass_fds=[theirs.fileno()])))
    with _forking():
        yield


def stop_servers():
    while _servers:
        connection, process = _servers.pop()
        connection.close()
        process.kill()
        process.wait()


def _forking():
    really_start = pkgutil.resolve_name(_FORK_EXEC)

    def start(*given):
        command, _, _, kept, folder, variables, stdin, _, _, stdout, _, stderr, _, errors, _, own_session, *_ = given
        arguments = [os.fsdecode(each) for each in command[1:]]
        arguments = arguments[1:] if arguments[:1] == ["-u"] else arguments  # a fork writes each line at once anyway
        if command[0] != sys.executable or not arguments or re.match("-(?![cm]$)", arguments[0]):
            return really_start(*given)
        files = {number: number for number in (0, 1, 2, *kept) if number != errors}
        files |= {number: file for number, file in enumerate((stdin, stdout, stderr)) if file != -1}
        environment = dict(os.environb if variables is None else (each.split(b"=", 1) for each in variables))
        return _ask(Start(arguments, environment, os.path.abspath(folder or "."), [*files], own_session), files)

    return mock.patch(_FORK_EXEC, start)


def _ask(start, files):
    """The server forks twice, and this process adopts the orphan."""
    connection, libc = _servers[next(_turns) % len(_servers)][0], ctypes.CDLL(None)
    libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        socket.send_fds(connection, [pickle.dumps(tuple(start))], list(files.values()))
        return int(connection.recv(32))
    finally:
        libc.prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(connection):
    """Returns only in a fork, with its arguments for Python."""
    while True:
        message, files, *_ = socket.recv_fds(connection, _MESSAGE_BYTES, _MOST_FILES)
        if not message:
            os._exit(0)
        reading, writing = os.pipe()
        if not os.fork():
            middle = os.getpid()
            if child := os.fork():
                os.write(writing, b"%d" % child)
                os._exit(0)
            os.close(reading), os.close(writing), connection.close()
            while os.getppid() == middle:
                time.sleep(0.001)
            return _become(Start(*pickle.loads(message)), files)
        os.wait()
        connection.send(os.read(reading, 32))
        for file in (reading, writing, *files):
            os.close(file)


def _become(start, files):
    import numpy
    import torch

    spares = [fcntl.fcntl(file, fcntl.F_DUPFD, max(start.descriptors) + 1) for file in files]
    for file in files:
        os.close(file)
    for spare, number in zip(spares, start.descriptors, strict=True):
        os.dup2(spare, number)
        os.close(spare)
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):  # the old ones remember another kind of file
        fresh = open(stream.fileno(), "w", 1, stream.encoding, stream.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, fresh)
    if start.has_own_session:
        os.setsid()
    os.chdir(start.folder)
    os.environb.clear()
    os.environb.update(start.environment)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or torch.get_num_threads()))
    torch.default_generator.seed(), numpy.random.seed()
    return _with_own_server(start.arguments, start.descriptors)


def _with_own_server(arguments, descriptors=()):
    """Forks one while this process has yet to run anything. Returns here, and in each fork that the server makes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        _servers[:] = [(ours, None)]
        return arguments
    ours.close()
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {0, 1, 2, *descriptors}:  # whoever waits for their end must not wait for the server
        os.dup2(nothing, number)
    return _serve(theirs)


def _run(arguments):
    """As `python` would."""
    first, *rest = arguments
    given = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:1] = [os.getcwd() if first in ("-c", "-m") else os.path.dirname(first), *given]
    if first == "-c":
        sys.argv, sys.modules["__main__"] = [first, *rest[1:]], (main := types.ModuleType("__main__"))
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _main(libraries, *arguments):
    gc.disable()
    for name in libraries.split(","):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    if arguments[0] == "--serve":
        arguments = _serve(socket.socket(fileno=int(arguments[1])))
    else:
        arguments = _with_own_server(arguments)
    _forking().start()
    _run(arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
