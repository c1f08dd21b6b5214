"""`save` and `async_save`.

Each rank writes and syncs a file with a new name. Then rank 0 replaces the index, and only then deletes the old files.
So the folder always holds one whole checkpoint.
"""

import contextlib
import functools
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.checkpoint import tree
from shardwise.checkpoint.deferred import Deferred
from shardwise.checkpoint.folders import claimed
from shardwise.checkpoint.index import Cutting, commit, file_name
from shardwise.checkpoint.model_state import read_model
from shardwise.checkpoint.optimizer_state import read_optimizer
from shardwise.checkpoint.party import Party, current_party
from shardwise.checkpoint.shard_file import DTYPE_NAMES, bytes_of, checksum, write_file
from shardwise.checkpoint.stateful import PerRank, is_stateful, model_for
from shardwise.checkpoint.values import StateDictOptions
from shardwise.errors import CheckpointError
from shardwise.garbage import collections_paused
from shardwise.host_memory import host_available, ranks_on_host, usable
from shardwise.parts import cuts_of, place_in, ranks_by_place

COMPARED_ALONE_BYTES = 1 << 16


@collections_paused()
def save(state_dict: Mapping[str, Any], *, checkpoint_id: str | os.PathLike) -> None:
    """Write a checkpoint to a folder that all ranks see. If this fails or is killed, an earlier one there stays whole.

    The values may be tensors, DTensors, plain data, models, optimizers, and anything else with `state_dict` and
    `load_state_dict`. Where ranks differ in a value that is not a tensor or `PerRank`, the first rank's is saved.
    """
    party = current_party()
    _Plan(party, state_dict, checkpoint_id, copies=False).write()


@collections_paused()
def async_save(state_dict: Mapping[str, Any], *, checkpoint_id: str | os.PathLike) -> futures.Future:
    """As `save`, but this returns once the state is copied to host memory. It first waits for an earlier save.

    If the host has no room for the copy, it returns only when the checkpoint is written.
    """
    party = current_party()
    saving = party.in_background((plan := _Plan(party, state_dict, checkpoint_id, copies=True)).write)
    if not plan.has_copies:
        futures.wait([saving])
    return saving


class _Plan:
    def __init__(self, party: Party, state: Mapping[str, Any], folder: str | os.PathLike, copies: bool) -> None:
        self._party = party
        self._tensors: dict[str, dict[str, Any]] = {}  # the index's entries
        self._meshes: dict[Any, dict[str, Any]] = {}
        self._names: dict[Any, tuple[str, Tensor]] = {}  # by memory, so that tied tensors are stored once
        self._parts: dict[str, Tensor] = {}  # what this rank writes
        self._plain: list[str] = []  # the parts that are not of DTensors, and may be the same on other ranks
        self._place_in = functools.cache(lambda mesh: None if mesh.get_coordinate() is None else place_in(mesh))
        self._own: dict[str, Any] = {}
        self._folder = party.attempt(lambda: self._describe(state, folder))
        outline = checksum(json.dumps([self._tensors, [*self._meshes.values()], _outline(self._root)]).encode())
        offers = party.share([outline, secrets.token_hex(8), os.path.normpath(folder)])
        if len(folders := {offer[2] for offer in offers}) > 1:
            raise CheckpointError(f"The ranks must save to one folder, but gave {sorted(folders)[:3]}.")
        self._token = offers[0][1]
        self._leader = [offer[0] for offer in offers].index(outline)  # the first rank with the same keys
        self.has_copies = copies and self._has_room_for_copies()
        party.attempt(lambda: self._settle(self.has_copies))

    @property
    def _description(self) -> list[Any]:
        return [self._root, self._tensors, [*self._meshes.values()]]

    def write(self) -> None:
        party, path = self._party, self._folder / file_name(self._token, self._party.rank)
        with contextlib.ExitStack() as stack:
            party.attempt_on_first(lambda: stack.enter_context(claimed(self._folder)))
            self._leave_out_replicas()
            try:
                files = party.share(party.attempt(lambda: write_file(path, self._parts, self._own)))
            except CheckpointError:
                with contextlib.suppress(OSError):
                    path.unlink()
                raise
            finally:
                self._parts.clear()
            mine = self._description
            others = party.share(mine if self._leader == party.rank > 0 else None)
            party.attempt_on_first(lambda: self._commit([mine, *others[1:]], files))

    def _leave_out_replicas(self) -> None:
        """A plain tensor that differs from the leader's, as a batch norm's statistics do, is written by both."""
        if self._party.size == 1:
            return
        large = [[name] for name in self._plain if self._parts[name].nbytes > COMPARED_ALONE_BYTES]
        groups = [[name for name in self._plain if self._parts[name].nbytes <= COMPARED_ALONE_BYTES], *large]
        mine = self._party.attempt(lambda: [_digest(self._parts[name] for name in group) for group in groups])
        leaders = self._party.share(mine if self._leader == self._party.rank else None)[self._leader]
        for group, digest, other in zip(groups, mine, leaders, strict=True):
            for name in group if digest == other and self._leader != self._party.rank else ():
                del self._parts[name]

    def _describe(self, state: Mapping[str, Any], folder: str | os.PathLike) -> Path:
        if not isinstance(state, Mapping) or not os.fspath(folder):
            raise CheckpointError('save takes a dict, such as {"model": model}, and a folder as checkpoint_id.')
        self._root = self._encode(dict(state), (), state)
        return Path(folder).absolute()

    def _encode(self, value: Any, path: tree.Path, beside: Mapping) -> tree.Node:
        if isinstance(value, PerRank):
            own = value.value.state_dict() if is_stateful(value.value) else value.value
            self._own[tree.name_of(path)] = tree.encode(own, path, self._store_own)
            return {"per rank": None}
        if isinstance(value, nn.Module):
            value = read_model(value, None, StateDictOptions())
        elif isinstance(value, Optimizer):
            value = read_optimizer(model_for(value, beside), value, fills=False)
        elif is_stateful(value):
            value = value.state_dict()
        elif type(value) is dict and len(path) < tree.DEEPEST and all(type(key) in (str, int) for key in value):
            return {"dict": [[key, self._encode(item, (*path, key), value)] for key, item in value.items()]}
        return tree.encode(value, path, self._store)

    def _store_own(self, tensor: Tensor, path: tree.Path) -> str:
        if isinstance(tensor, DTensor):
            raise CheckpointError(f"'{tree.shown(path)}' is a DTensor, which needs no PerRank.")
        self._parts[tree.name_of(path)] = _storable(tensor, path)
        return tree.name_of(path)

    def _store(self, tensor: Tensor, path: tree.Path) -> str:
        local = _storable(tensor, path)
        memory = (
            (_place_of(local), getattr(tensor, "placements", None), tensor.shape)
            if _has_no_empty_part(tensor) and not isinstance(tensor, Deferred)
            else id(tensor)
        )
        if memory in self._names:
            return self._names[memory][0]
        name = tree.name_of(path)
        self._names[memory] = name, tensor
        entry = self._tensors[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
        if not isinstance(tensor, DTensor):
            self._parts[name] = local
            self._plain.append(name)
            return name
        mesh, cuts = tensor.device_mesh, cuts_of(_torch.spec_of(tensor))
        coordinate = self._place_in(mesh)
        if cuts is None:
            raise CheckpointError(f"'{tree.shown(path)}' is placed {tensor.placements}. Redistribute it first.")
        if mesh not in self._meshes:
            ranks = ranks_by_place(mesh)
            if coordinate is not None and ranks[tuple(coordinate)] != mesh.get_rank():
                raise CheckpointError(f"The rows of {mesh} are in different orders. List its ranks in ascending order.")
            described: dict[str, Any] = {"shape": list(mesh.shape), "ranks": ranks.flatten().tolist()}
            described |= {} if described["ranks"] == sorted(described["ranks"]) else {"by_place": True}
            self._meshes[mesh] = {"number": len(self._meshes), **described}
        entry.update(mesh=self._meshes[mesh]["number"], cuts=cuts)
        cutting = Cutting(name, tensor.shape, mesh.shape, cuts)
        if coordinate is not None and tuple(map(len, cutting.box_at(coordinate))) != local.shape:
            raise CheckpointError(f"The parts of '{tree.shown(path)}' are not cut as torch.chunk cuts.")
        if coordinate is not None and local.numel() and cutting.writer_of(coordinate) == coordinate:
            self._parts[name] = local
        return name

    def _has_room_for_copies(self) -> bool:
        """PyTorch rounds pinned memory up to a power of two, and keeps it for the next save."""
        parts, party = self._parts.values(), self._party
        pinned = sum(1 << (part.nbytes - 1).bit_length() for part in parts if part.is_cuda)
        needed = max(pinned - party.pinned_bytes, 0) + sum(part.nbytes for part in parts if not part.is_cuda)
        if has_room := needed * ranks_on_host() <= usable(host_available()):
            party.pinned_bytes = max(party.pinned_bytes, pinned)
        return has_room

    def _settle(self, copies: bool) -> None:
        """Other threads will read the parts, so the device must have finished with them."""
        devices = {part.device for part in self._parts.values() if not part.is_cpu}
        for name, part in self._parts.items() if copies else ():
            copy = torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)
            self._parts[name] = copy.copy_(part, non_blocking=part.is_cuda)
        for device in devices:
            torch.accelerator.synchronize(device)
        self._names.clear()

    def _commit(self, descriptions: list[Any], files: list[Any]) -> None:
        root, tensors, meshes = {"dict": []}, {}, []  # type: ignore[var-annotated]
        for rank, description in enumerate(descriptions):
            if description is not None:
                root, first = tree.merged(root, description[0]), len(meshes)
                meshes += [{key: mesh[key] for key in mesh if key != "number"} for mesh in description[2]]
                meshes.append({"shape": [1], "ranks": [rank]})  # for its plain tensors
                for name, entry in description[1].items():
                    mesh = first + entry["mesh"] if "mesh" in entry else len(meshes) - 1
                    tensors.setdefault(name, {"cuts": [], **entry, "mesh": mesh})
        for rank, (size, _) in enumerate(files):
            if not (path := self._folder / file_name(self._token, rank)).is_file() or path.stat().st_size != size:
                raise CheckpointError(
                    f"Rank {rank}'s file is not in {self._folder}. Save to a folder that all hosts share."
                )
        body = {"token": self._token, "files": files, "meshes": meshes, "tensors": tensors, "state": root}
        commit(self._folder, self._token, body)


def _storable(tensor: Tensor, path: tree.Path) -> Tensor:
    local = _torch.local_of(tensor).detach()
    if local.is_meta or local.layout is not torch.strided or local.dtype not in DTYPE_NAMES:
        what = "on the meta device" if local.is_meta else f"a {local.layout} tensor of {local.dtype}"
        raise CheckpointError(f"'{tree.shown(path)}' is {what}, which cannot be saved.")
    return local


def _digest(tensors: Iterable[Tensor]) -> str:
    return checksum("".join(checksum(bytes_of(t)) for t in tensors if not isinstance(t, Deferred)).encode())


def _place_of(tensor: Tensor) -> tuple:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _has_no_empty_part(tensor: Tensor) -> bool:
    """Whether every rank is sure to have memory by which to tell a tie."""
    counts = [1] * tensor.ndim
    if isinstance(tensor, DTensor):
        for axis, dim in cuts_of(_torch.spec_of(tensor)) or ():
            counts[dim] *= tensor.device_mesh.size(axis)
    return all(
        size and (size % count == 0 or size >= 2 * count**2) for size, count in zip(tensor.shape, counts, strict=True)
    )


def _outline(node: tree.Node) -> Any:
    """The keys without the values."""
    is_dict = isinstance(node, dict) and "dict" in node
    return [[key, _outline(item)] for key, item in node["dict"]] if is_dict else None
