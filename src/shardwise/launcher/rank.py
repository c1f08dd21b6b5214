"""The program that each rank of a pool runs."""

import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

import cloudpickle
import torch.distributed as dist

from shardwise.errors import ShardwiseError
from shardwise.garbage import import_all
from shardwise.launcher.messages import Failure, Greeting
from shardwise.mesh import start_process_group


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops us
    connection = Connection(descriptor)
    os.set_inheritable(connection.fileno(), False)
    greeting: Greeting = connection.recv()
    sys.argv = greeting.argv
    threading.Thread(target=_exit_with_parent, args=(greeting.parent_pid,), daemon=True).start()
    if greeting.libraries:
        import_all(greeting.libraries)
    while True:
        try:
            task = connection.recv_bytes()
        except (EOFError, OSError):
            break
        reply = _run(task, greeting)
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send_bytes(reply)
    if dist.is_initialized():
        dist.destroy_process_group()


def _run(task: bytes, greeting: Greeting) -> bytes:
    try:
        if not dist.is_initialized():
            store = dist.FileStore(greeting.store_path, greeting.size)
            start_process_group(greeting.device, store=store, rank=greeting.rank, world_size=greeting.size)
        return cloudpickle.dumps(pickle.loads(task)())
    except SystemExit as error:
        failure: BaseException = ShardwiseError(f"Rank {greeting.rank} called exit({error.code!r}).")
    except BaseException as error:
        failure = error
    return pickle.dumps(Failure.of_error(greeting.rank, failure))


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)
