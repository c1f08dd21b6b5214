"""Loading some of a checkpoint's entries, as libraries do, while still checking each of those in full."""

import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise import checkpoint
from shardwise.checkpoint import tree
from shardwise.checkpoint.model_state import read_model
from shardwise.checkpoint.names import listed
from shardwise.checkpoint.optimizer_state import names_in
from shardwise.checkpoint.party import current_party
from shardwise.checkpoint.reading import Reader
from shardwise.checkpoint.stateful import model_for
from shardwise.checkpoint.values import StateDictOptions
from shardwise.errors import CheckpointError

_NOTHING = torch.empty(0)  # stands for a tensor that need not be read


class Stored:
    """A checkpoint's folder. All ranks make each call."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder)
        self._index = current_party().attempt(lambda: Reader(self.folder).index)
        self.entries = tree.children_of(self._index["state"]) or {}

    def names_under(self, entry: str) -> list[Any]:
        return list(tree.children_of(self.entries.get(entry)) or ())

    def is_small(self, entry: str) -> bool:
        """Whether nothing in it was sharded or differs by rank."""
        names = []

        def note(name: str, _: Any) -> torch.Tensor:
            names.append(name)
            return _NOTHING

        try:
            tree.decode(self.entries[entry], (), note)
        except CheckpointError:  # a `PerRank` value
            return False
        return not any(self._index["tensors"][name]["cuts"] for name in names)

    def load(self, state: MutableMapping[str, Any], strict: bool = True, namer: nn.Module | None = None) -> None:
        """`namer` names the optimizers' parameters, and is not loaded itself."""
        wanted = dict(state) if namer is None else {**state, "(names)": namer}
        if strict:
            self._compare("entries", set(state), set(state) & set(self.entries))
            for key, value in state.items():
                self._check(key, value, wanted)
        checkpoint.load(wanted, checkpoint_id=self.folder, partial=True)
        state.update({key: wanted[key] for key in state})

    def _check(self, key: str, value: Any, beside: Mapping[str, Any]) -> None:
        if isinstance(value, nn.Module):
            value = read_model(value, None, StateDictOptions())
        if isinstance(value, Mapping):
            self._compare(f"names under '{key}'", set(value), set(self.names_under(key)))
        elif isinstance(value, Optimizer):
            node = (tree.children_of(self.entries[key]) or {}).get("param_groups")
            groups = tree.decode(node, (), lambda *_: _NOTHING) or ()
            own = {name for names in names_in(model_for(value, beside), value) for name in names}
            self._compare(f"parameters of '{key}'", own, {name for group in groups for name in group["params"]})

    def _compare(self, what: str, own: set[Any], saved: set[Any]) -> None:
        if own != saved:
            verb, names = ("lacks", own - saved) if own - saved else ("has unknown", saved - own)
            raise CheckpointError(
                f"The checkpoint in {self.folder} {verb} {what}: {listed(sorted(names, key=str))}. "
                "Load it into the same kind of model and optimizer that it was saved from."
            )
