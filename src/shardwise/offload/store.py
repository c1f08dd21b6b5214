"""GPU tensors whose memory can move to the host and back.

A tensor that is away is still a GPU tensor, over host memory that kernels reach across the bus. So whatever reads or
writes it is right wherever it is, and moving it changes only speed and room.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.offload.gpu import Gpu
from shardwise.offload.pinned import PinnedPool, lease_of


class Kind(IntEnum):
    """In the order in which they leave: a step reads state once, gradients twice and weights three times."""

    STATE = 0
    GRADIENT = 1
    WEIGHT = 2


@dataclass(eq=False, slots=True)
class _Piece:
    tensor: weakref.ref
    kind: Kind
    nbytes: int
    is_away: bool  # or leaving


@dataclass(slots=True)
class _Move:
    tensor: Tensor
    target: Tensor
    wait: Callable[[], None]


class Store:
    """No one may write to a tensor between the start and the finish of its move."""

    def __init__(self, gpu: Gpu, pool: PinnedPool) -> None:
        self._gpu, self._pool = gpu, pool
        self._pieces: dict[int, _Piece] = {}  # by the tensor's id
        self._places: dict[tuple[Kind, bool], dict[_Piece, None]] = {(k, a): {} for k in Kind for a in (False, True)}
        self._moves: dict[_Piece, _Move] = {}  # oldest first
        self.here, self.away = [0] * len(Kind), [0] * len(Kind)  # bytes of each kind, once all moves are finished
        self.largest, self.host_is_full = 0, False
        self._leaving = 0

    @property
    def on_gpu(self) -> int:
        return sum(self.here) + self._leaving

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._pieces

    def add(self, tensor: Tensor, kind: Kind) -> None:
        if (key := id(tensor)) not in self._pieces and tensor.numel():
            forget = weakref.WeakMethod(self._forget)
            reference = weakref.ref(tensor, lambda _: (bound := forget()) and bound(key))
            self._pieces[key] = piece = _Piece(reference, kind, tensor.nbytes, lease_of(tensor) is not None)
            self._count(piece, 1)
            self.largest = max(self.largest, piece.nbytes)

    def send(self, kind: Kind, nbytes: int) -> None:
        """Start moving at least this much to the host, if there is that much."""
        for piece in reversed([*self._places[kind, False]]) if nbytes > 0 else ():
            nbytes -= self._send(piece)
            if nbytes <= 0 or self.host_is_full:
                break

    def send_tensor(self, tensor: Tensor) -> None:
        if (piece := self._pieces.get(id(tensor))) is not None and not piece.is_away:
            self._send(piece)

    def fetch(self, kind: Kind, nbytes: int) -> int:
        """Start moving at most this much back, the last to leave first. Gives how much."""
        fetched = 0
        for piece in reversed([*self._places[kind, True]]) if nbytes > 0 else ():
            if fetched + piece.nbytes > nbytes or piece in self._moves:
                break
            if (tensor := _movable(piece)) is not None and (lease := lease_of(tensor)):
                target = torch.empty_like(tensor)
                self._start(piece, tensor, target, lease.on_host(tensor), target)
                fetched += piece.nbytes
        return fetched

    def free(self, nbytes: int) -> None:
        """Make this much room on the GPU now, if it can be made. What is leaving already goes first."""
        goal = self.on_gpu - nbytes
        for kind in Kind if nbytes > 0 else ():
            self.send(kind, sum(self.here) - goal)
        for piece in [*self._moves] if nbytes > 0 else ():
            if piece.is_away and self.on_gpu > goal:
                self._finish(piece)

    def finish(self, tensor: Tensor) -> None:
        if (piece := self._pieces.get(id(tensor))) in self._moves:
            self._finish(piece)  # type: ignore[arg-type]

    def finish_all(self) -> None:
        for piece in [*self._moves]:
            self._finish(piece)

    def _send(self, piece: _Piece) -> int:
        if piece in self._moves:  # arriving
            self._finish(piece)
        if piece.is_away or (tensor := _movable(piece)) is None:
            return 0
        lease = self._pool.lease(piece.nbytes)
        self.host_is_full = lease is None
        if lease is None:
            return 0
        self._start(piece, tensor, lease.on_gpu(tensor), tensor, lease.on_host(tensor))
        return piece.nbytes

    def _start(self, piece: _Piece, tensor: Tensor, target: Tensor, source: Tensor, copy: Tensor) -> None:
        lane = self._gpu.inward if piece.is_away else self._gpu.outward
        self._moves[piece] = _Move(tensor, target, lane.queue(lambda: copy.copy_(source, non_blocking=True)))
        self._turn(piece)
        self._leaving += piece.nbytes * piece.is_away
        if piece.kind is Kind.WEIGHT:  # a forward may write to its shards
            self._finish(piece)

    def _finish(self, piece: _Piece) -> None:
        move = self._moves.pop(piece)
        move.wait()
        self._leaving -= piece.nbytes * piece.is_away
        if _movable(piece) is None:
            self._turn(piece)
        else:
            with torch.no_grad():
                move.tensor.set_(move.target.untyped_storage(), 0, move.tensor.shape, move.tensor.stride())

    def _turn(self, piece: _Piece) -> None:
        self._count(piece, -1)
        piece.is_away = not piece.is_away
        self._count(piece, 1)

    def _count(self, piece: _Piece, sign: int) -> None:
        (self.away if piece.is_away else self.here)[piece.kind] += sign * piece.nbytes
        if sign > 0:
            self._places[piece.kind, piece.is_away][piece] = None
        else:
            del self._places[piece.kind, piece.is_away][piece]

    def _forget(self, key: int) -> None:
        self._count(self._pieces.pop(key), -1)


def _movable(piece: _Piece) -> Tensor | None:
    """An alias, as in a state dict that the user holds, would be left behind."""
    tensor = piece.tensor()
    return tensor if tensor is not None and _torch.is_sole_user_of_storage(tensor) else None
