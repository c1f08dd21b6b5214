"""`shardwise checkpoint`: looking at a checkpoint from one process."""

import json
import math
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardwise.checkpoint import tree
from shardwise.checkpoint.reading import Reader


def inspect(folder: Path) -> None:
    index = Reader(folder).index
    size = sum(size for size, _ in index["files"])
    numel = sum(math.prod(entry["shape"]) for entry in index["tensors"].values())
    print(
        f"{len(index['tensors']):,} tensors of {numel:,} values, {size / 1e6:,.1f} MB, from {len(index['files'])} ranks"
    )
    _show(index["state"], (), index["tensors"])


def verify(folder: Path) -> None:
    reader = Reader(folder)
    files = [reader.file(rank) for rank in range(len(reader.index["files"]))]
    parts = [(file, name, file.tensor(name).nbytes) for file in files for name in file.entries]
    with tqdm(total=sum(size for _, _, size in parts), unit="B", unit_scale=True, disable=None) as bar:
        for file, name, size in parts:
            file.verify(name)
            bar.update(size)
    print(f"{folder} is intact.")


def _show(node: tree.Node, path: tree.Path, tensors: dict[str, Any]) -> None:
    children = tree.children_of(node)
    if children and any(isinstance(child, dict) or "dict" in node for child in children.values()):
        for key, child in children.items():
            _show(child, (*path, key), tensors)
        return
    if children is not None or not isinstance(node, dict):
        text = json.dumps(node if children is None else list(children.values()))
    elif name := node.get("tensor") or node.get("array"):
        text = f"{tensors[name]['dtype']} {tensors[name]['shape']}"
    else:
        text = f"({next(iter(node))})"
    # Escaped, so that a key cannot send control codes to the terminal.
    print(f"{json.dumps(tree.shown(path))[1:-1]}: {text[:100]}{'...' * (len(text) > 100)}")
