"""A state as a JSON tree whose tensors are named, with no pickle."""

import base64
import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import CheckpointError

DEEPEST = 64
Path = tuple[Any, ...]
Node = Any  # a JSON scalar, or {kind: content}

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def shown(path: Path) -> str:
    return ".".join(map(str, path))


def encode(value: Any, path: Path, store: Callable[[Tensor, Path], Node]) -> Node:
    """`store` takes each tensor, and gives what stands for it."""
    if len(path) > DEEPEST:
        raise CheckpointError(f"'{shown(path[:4])}' is nested more than {DEEPEST} deep, or holds itself.")
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(value, path)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": store(torch.from_numpy(value.copy()), path)}
    if isinstance(value, Mapping) and all(type(key) in _SCALARS for key in value):
        items = [[key, encode(item, (*path, key), store)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [encode(item, (*path, index), store) for index, item in enumerate(value)]}  # type: ignore[arg-type]
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    raise CheckpointError(
        f"'{shown(path)}' is a {type(value).__name__}, which only pickle could store. Save tensors, numbers, strings "
        "and bytes, in lists and in dicts with plain keys."
    )


def decode(node: Node, path: Path, fetch: Callable[[Node, Path], Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in ("tensor", "array"):
        return fetch(content, path) if kind == "tensor" else fetch(content, path).numpy().copy()
    if kind in ("dict", "counter"):
        items = {key: decode(item, (*path, key), fetch) for key, item in content}
        return Counter(items) if kind == "counter" else items
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, (*path, index), fetch) for index, item in enumerate(content))
    if kind == "bytes":
        return base64.b64decode(content)
    raise CheckpointError(f"'{shown(path)}' was saved as PerRank, so it must be loaded as PerRank.")


def children_of(node: Node) -> dict[Any, Node] | None:
    """By key or position; None for a leaf."""
    if not isinstance(node, dict):
        return None
    ((kind, content),) = node.items()
    return dict(content) if kind in ("dict", "counter") else dict(enumerate(content)) if kind in _SEQUENCES else None


def merged(first: Node, second: Node) -> Node:
    """The keys of both, as when ranks hold different stages of a model. Where both have a value, the first counts."""
    if not all(isinstance(node, dict) and "dict" in node for node in (first, second)):
        return first
    items = dict(first["dict"])
    for key, item in second["dict"]:
        if key == "param_groups" and key in items and "list" in items[key]:  # each names its own parameters
            items[key] = {"list": items[key]["list"] + [g for g in item["list"] if g not in items[key]["list"]]}
        else:
            items[key] = merged(items[key], item) if key in items else item
    return {"dict": list(map(list, items.items()))}


def name_of(path: Path) -> str:
    """A tensor's name in a file. Unlike the dotted form, no two paths share one."""
    return json.dumps(path, separators=(",", ":"))
