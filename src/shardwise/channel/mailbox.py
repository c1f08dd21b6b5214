"""A channel in shared memory, for ranks on one host."""

import ctypes
import os
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from shardwise.channel.base import MAX_OUTSTANDING, MESSAGE_BYTES, Channel
from shardwise.channel.segment import Share, create_segment
from shardwise.channel.watch import job_watch

# A rank posts round n only after collecting round n - MAX_OUTSTANDING, which every peer posted only after
# collecting round n - DEPTH. So nobody still reads the place that round n overwrites.
DEPTH = 2 * MAX_OUTSTANDING
CELL_BYTES = 64  # one cache line, enough for a sem_t
SPIN_SECONDS = 0.002
LOOK_AROUND_SECONDS = 0.1


class _Deadline(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Mailbox(Channel):
    """A ring of rounds. Each rank has a POSIX semaphore per round, on which it counts its peers' messages.

    Semaphores order memory on every processor, so a round is also a fence: whatever a rank wrote to shared
    memory before `post` is visible to the others after `collect`.
    """

    def __init__(self, share: Share, timeout: timedelta) -> None:
        members = share([dist.get_rank(), os.getpid()])
        self.ranks, self._pids = [rank for rank, _ in members], [pid for _, pid in members]
        self.index, size = self.ranks.index(dist.get_rank()), len(members)
        self._timeout, self._posted, self._collected, self._arrived = timeout, 0, 0, 0

        self._watch, self._round_bytes = job_watch(), size * MESSAGE_BYTES
        cells = size * (DEPTH + 1)
        self._segment = create_segment(DEPTH * self._round_bytes + cells * CELL_BYTES, share, self.index == 0)
        start = self._segment.data_ptr()
        self._messages = memoryview((ctypes.c_char * (DEPTH * self._round_bytes)).from_address(start)).cast("B")
        addresses = [start + len(self._messages) + cell * CELL_BYTES for cell in range(cells)]
        self._progress = [ctypes.c_int64.from_address(address) for address in addresses[:size]]
        semaphores = [[ctypes.c_void_p(a) for a in addresses[size * row :][:size]] for row in range(1, DEPTH + 1)]
        self._mine = [row.pop(self.index) for row in semaphores]
        self._theirs = semaphores

        self._libc = ctypes.CDLL(None)
        for semaphore in self._mine:
            self._libc.sem_init(semaphore, 1, 0)
        share(None)  # nobody may post to a semaphore before its owner has initialized it
        # Waking a sleeper is slow, but spinning would starve a peer that has no core of its own.
        on_host = max(size, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
        self._spins = on_host * torch.get_num_threads() <= len(os.sched_getaffinity(0)) and len(set(self._pids)) == size

    def post(self, message: bytes) -> None:
        place = self._posted % DEPTH
        at = place * self._round_bytes + self.index * MESSAGE_BYTES
        self._messages[at : at + MESSAGE_BYTES] = message
        self._posted += 1
        self._progress[self.index].value = self._posted
        for semaphore in self._theirs[place]:
            self._libc.sem_post(semaphore)

    def collect(self, doing: object) -> bytes:
        place = self._collected % DEPTH
        semaphore = self._mine[place]
        while self._arrived < len(self.ranks) - 1:
            if self._libc.sem_trywait(semaphore):
                self._wait(semaphore, doing)
            self._arrived += 1
        self._collected, self._arrived = self._collected + 1, 0
        return bytes(self._messages[place * self._round_bytes : (place + 1) * self._round_bytes])

    def _wait(self, semaphore: ctypes.c_void_p, doing: object) -> None:
        spin_until = time.monotonic() + SPIN_SECONDS
        while self._spins and time.monotonic() < spin_until:
            if not self._libc.sem_trywait(semaphore):
                return
            os.sched_yield()  # with other programs running, the peer may be waiting for this very core
        if not self._sleep_on(semaphore):
            with self._watch.waiting(doing, self._timeout) as wait:
                while not self._sleep_on(semaphore):
                    if dead := [peer for peer in self._absent() if not _is_alive(self._pids[peer])]:
                        raise self._watch.loss(doing, self.ranks[dead[0]])
                    wait.absent = [self.ranks[peer] for peer in self._absent()]
                    self._watch.check(wait)

    def _sleep_on(self, semaphore: ctypes.c_void_p) -> bool:
        return not self._libc.sem_timedwait(semaphore, ctypes.byref(_deadline_in(LOOK_AROUND_SECONDS)))

    def _absent(self) -> list[int]:
        return [peer for peer, posted in enumerate(self._progress) if posted.value <= self._collected]


def _deadline_in(seconds: float) -> _Deadline:
    return _Deadline(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
