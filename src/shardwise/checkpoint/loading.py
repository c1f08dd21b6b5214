"""`load`: every rank reads and checks all that it needs, and only then does any of them change anything."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.checkpoint import tree
from shardwise.checkpoint.model_state import read_model, write_model
from shardwise.checkpoint.names import listed, parameter_names
from shardwise.checkpoint.optimizer_state import load_into, loadable, names_in
from shardwise.checkpoint.party import Party, current_party
from shardwise.checkpoint.reading import Reader
from shardwise.checkpoint.stateful import PerRank, is_stateful, model_for
from shardwise.checkpoint.values import StateDictOptions
from shardwise.errors import CheckpointError
from shardwise.garbage import collections_paused
from shardwise.layout import chunk_box
from shardwise.parts import copy_to, cuts_of, place_in, spec_like

PARTIAL_HINT = "To load only the keys that both have, pass partial=True."
OPTIMIZER_HINT = " A new optimizer's own state_dict() is empty: pass the optimizer itself, or use get_state_dict."


@collections_paused()
def load(state_dict: MutableMapping[str, Any], *, checkpoint_id: str | os.PathLike, partial: bool = False) -> None:
    """Fill `state_dict` from a checkpoint, in whatever layout it now has.

    Tensors are changed in place, models and other objects are loaded, and other values are replaced. If the checkpoint
    is damaged or does not fit, all ranks raise `CheckpointError` and nothing changes.

    Args:
        state_dict: As for `save`.
        checkpoint_id: The checkpoint's folder.
        partial: Allow keys that only the checkpoint has, or only `state_dict`.
    """
    party = current_party()
    plan = party.attempt(lambda: _Plan(party, state_dict, Path(checkpoint_id), partial))
    if len(set(party.share(plan.token))) > 1:
        raise CheckpointError(f"The ranks found different checkpoints at {checkpoint_id}. Give all the same folder.")
    plan.check_unexpected_keys()
    for actions in (plan.for_objects, plan.for_tensors, plan.for_optimizers):  # objects' own code may yet refuse
        party.attempt(lambda actions=actions: [action() for action in actions])  # type: ignore[misc]


class _Plan:
    def __init__(self, party: Party, state: MutableMapping[str, Any], folder: Path, is_partial: bool) -> None:
        if not isinstance(state, MutableMapping):
            raise CheckpointError('load takes a dict to fill, such as {"model": model}.')
        self._party, self._reader, self._is_partial = party, Reader(folder), is_partial
        self.token = self._reader.index["token"]
        self._is_same_layout = len(self._reader.index["files"]) == party.size
        self._took_own_copy, self._place_in = False, cache(place_in)
        self._start(state)
        if self._took_own_copy and not self._is_same_layout:  # which came to light only later
            self._start(state)
        self._reader.verify()

    def _start(self, state: MutableMapping[str, Any]) -> None:
        self.for_objects: list[Callable[[], Any]] = []
        self.for_tensors: list[Callable[[], Any]] = []
        self.for_optimizers: list[Callable[[], Any]] = []
        self._unexpected: list[str] = []
        self._fill(state, self._reader.index["state"], ())

    def check_unexpected_keys(self) -> None:
        """A key that this rank has no use for may be another rank's, as in a pipeline."""
        first, *others = self._party.share(self._unexpected)
        if unwanted := sorted(set(first).intersection(*others)):
            hint = OPTIMIZER_HINT * any(".state." in f".{key}" for key in unwanted)
            raise CheckpointError(f"The checkpoint has {listed(unwanted)}, which the state lacks. {PARTIAL_HINT}{hint}")

    def _matched(self, keys: Any, node: tree.Node, path: tree.Path) -> dict[Any, tree.Node]:
        if (saved := tree.children_of(node)) is None:
            raise CheckpointError(f"'{tree.shown(path)}' holds several values here, but one in the checkpoint.")
        if not self._is_partial:
            if missing := [tree.shown((*path, key)) for key in keys if key not in saved]:
                raise CheckpointError(f"The checkpoint lacks {listed(missing)}. {PARTIAL_HINT}")
            self._unexpected += [tree.shown((*path, key)) for key in saved if key not in keys]
        return {key: saved[key] for key in keys if key in saved}

    def _fill(self, container: Any, node: tree.Node, path: tree.Path) -> None:
        keys = container if isinstance(container, Mapping) else range(len(container))
        for key, saved in self._matched(keys, node, path).items():
            value, inner = container[key], (*path, key)
            if isinstance(value, PerRank):
                self._plan_per_rank(value, saved, inner)
            elif isinstance(value, nn.Module):
                state = self._like(read_model(value, None, StateDictOptions()), saved, inner)
                self.for_tensors.append(partial(write_model, value, state, StateDictOptions(strict=False)))
            elif isinstance(value, Optimizer):
                self._plan_optimizer(value, model_for(value, container), saved, inner)
            elif is_stateful(value):
                current = value.state_dict()
                state = self._like(current, saved, inner)
                self.for_objects.append(partial(_load_object, value, current, state, self._is_partial))
            elif isinstance(value, Tensor):
                if value.is_meta:
                    raise CheckpointError(f"'{tree.shown(inner)}' is on the meta device. Pass the model itself.")
                self.for_tensors.append(partial(_copy, value, self._like(value, saved, inner)))
            elif (isinstance(value, MutableMapping) and not isinstance(value, Counter)) or (
                isinstance(value, list) and _holds_tensors(value)
            ):
                self._fill(value, saved, inner)
            else:
                new = _owned(self._like(value, saved, inner), value, False)
                self.for_tensors.append(partial(container.__setitem__, key, new))

    def _like(self, pattern: Any, node: tree.Node, path: tree.Path) -> Any:
        """The saved value, with tensors that are placed as those in `pattern`."""
        if isinstance(pattern, Tensor):
            if not isinstance(node, dict) or "tensor" not in node:
                raise CheckpointError(f"'{tree.shown(path)}' is a tensor here, but not in the checkpoint.")
            return self._read(node["tensor"], pattern, path)
        if isinstance(pattern, Mapping) and _holds_tensors(pattern):
            return {
                key: self._like(pattern[key], n, (*path, key)) for key, n in self._matched(pattern, node, path).items()
            }
        if type(pattern) in (list, tuple) and _holds_tensors(pattern):
            saved = self._matched(range(len(pattern)), node, path)
            return type(pattern)(
                self._like(v, saved[i], (*path, i)) if i in saved else v for i, v in enumerate(pattern)
            )
        return self._whole(node, path)

    def _whole(self, node: tree.Node, path: tree.Path) -> Any:
        return tree.decode(node, path, lambda name, _: self._read_plain(name))

    def _read_plain(self, name: str) -> Tensor:
        """This rank's own copy if it wrote one, since ranks may differ, and otherwise the first rank's."""
        entry, rank = self._reader.index["tensors"][name], self._party.rank
        if self._is_same_layout and rank and not entry["cuts"] and name in self._reader.file(rank).entries:
            own = self._reader.stored(rank, name)
            if list(own.shape) == entry["shape"]:
                self._took_own_copy = True
                return own
        return self._reader.read(name)

    def _read(self, name: str, pattern: Tensor, path: tree.Path) -> Tensor:
        if (shape := tuple(self._reader.index["tensors"][name]["shape"])) != pattern.shape:
            raise CheckpointError(
                f"'{tree.shown(path)}' has the shape {shape} in the checkpoint, but {tuple(pattern.shape)} here."
            )
        if not isinstance(pattern, DTensor):
            return self._read_plain(name)
        mesh, cuts = pattern.device_mesh, cuts_of(_torch.spec_of(pattern))
        if cuts is None or mesh.get_coordinate() is None:
            raise CheckpointError(
                f"'{tree.shown(path)}' is placed {pattern.placements} on {mesh}, so it cannot be filled."
            )
        entry = self._reader.index["tensors"][name]
        saved_layout = self._reader.index["meshes"][entry["mesh"]]["shape"], list(map(tuple, entry["cuts"]))
        self._is_same_layout &= saved_layout == (list(mesh.shape), cuts)
        part = self._reader.read(name, chunk_box(shape, mesh.shape, cuts, self._place_in(mesh)))
        return _torch.wrap(part, spec_like(pattern, part.dtype))

    def _plan_optimizer(self, optimizer: Optimizer, model: nn.Module, node: tree.Node, path: tree.Path) -> None:
        """Its state comes from the checkpoint, since a new optimizer has none to fill."""
        parameters = {name: parameter for parameter, name in parameter_names(model).items()}
        stepped = {name for names in names_in(model, optimizer) for name in names}
        sections = self._matched(("state", "param_groups"), node, path)
        groups = self._whole(sections["param_groups"], (*path, "param_groups"))
        listed_names = [[name, None] for group in groups for name in group["params"]]
        self._matched(stepped, {"dict": listed_names}, path)

        def fetch(name: str, inner: tree.Path) -> Tensor:
            parameter, shape = parameters[inner[len(path) + 1]], self._reader.index["tensors"][name]["shape"]
            is_like_parameter = tuple(shape) == parameter.shape and inner[-1] != "step"
            return self._read(name, parameter, inner) if is_like_parameter else self._read_plain(name)

        saved = (tree.children_of(sections["state"]) or {}).items()
        entries = {name: tree.decode(n, (*path, "state", name), fetch) for name, n in saved if name in stepped}
        prepare = partial(loadable, model, optimizer, {"state": entries, "param_groups": groups}, strict=False)
        if any(parameter.is_meta for parameter in parameters.values()):  # the state goes where the weights will be
            self.for_optimizers.append(lambda: load_into(optimizer, prepare()))
        else:
            self.for_optimizers.append(partial(load_into, optimizer, prepare()))

    def _plan_per_rank(self, holder: PerRank, node: tree.Node, path: tree.Path) -> None:
        rank, size, count = self._party.rank, self._party.size, len(self._reader.index["files"])
        own = self._reader.file(rank).own if count == size else {}
        if node != {"per rank": None} or tree.name_of(path) not in own:
            raise CheckpointError(
                f"'{tree.shown(path)}' needs a value for each of {size} ranks, which this checkpoint from {count} does "
                "not have. Leave it out, and pass partial=True."
            )
        value = tree.decode(own[tree.name_of(path)], path, lambda name, _: self._reader.stored(rank, name).clone())
        load_value = holder.value.load_state_dict if is_stateful(holder.value) else partial(setattr, holder, "value")
        self.for_objects.append(partial(load_value, value))


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)


def _copy(target: Tensor, source: Tensor) -> None:
    _torch.local_of(target).detach().copy_(_torch.local_of(source))


def _load_object(target: Any, current: Any, saved: Any, is_partial: bool) -> None:
    """The object may keep the tensors that it is given, so they must be its own kind and not views of a file."""
    target.load_state_dict(_owned(saved, current, is_partial))


def _owned(saved: Any, current: Any, is_partial: bool) -> Any:
    if isinstance(saved, Tensor):
        device = _torch.local_of(current).device if isinstance(current, Tensor) and not current.is_meta else "cpu"
        return copy_to(saved, device)
    if type(saved) is dict:
        current = current if isinstance(current, Mapping) else {}
        new = {key: _owned(value, current.get(key), is_partial) for key, value in saved.items()}
        return {**current, **new} if is_partial else new
    if type(saved) in (list, tuple):
        patterns = current if isinstance(current, list | tuple) and len(current) == len(saved) else [None] * len(saved)
        return type(saved)(_owned(*pair, is_partial) for pair in zip(saved, patterns, strict=True))
    return saved
