"""`shardwise checkpoint`: what one process can do with a checkpoint."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from shardwise.checkpoint import convert_from_pytorch, tree
from shardwise.checkpoint.exporting import WEIGHTS_FILE, stored_weights, write_weights
from shardwise.checkpoint.index import INDEX_NAME
from shardwise.checkpoint.party import current_party
from shardwise.checkpoint.reading import Reader
from shardwise.errors import InputError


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
    with _bar(sum(size for _, _, size in parts)) as bar:
        for file, name, size in parts:
            file.verify(name)
            bar.update(size)
    print(f"{folder} is intact.")


def export(folder: Path, out: Path, key: str, dtype: str | None, model: str | None) -> None:
    if (out / WEIGHTS_FILE).exists():
        raise InputError(f"{out / WEIGHTS_FILE} would be overwritten. Choose another folder, or remove it.")
    weights, wanted = stored_weights(folder, key), getattr(torch, dtype) if dtype else None
    with _bar(None) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        if model is None:
            write_weights(current_party(), weights, out, wanted, progress)
        else:
            from shardwise.pretrained.saving import save_in_likeness

            save_in_likeness(model, weights, out, wanted, progress)
    print(f"Saved the model in {out}")


def convert(folder: Path, out: Path, unpickle: bool) -> None:
    if (out / INDEX_NAME).exists():
        raise InputError(f"The checkpoint in {out} would be overwritten. Choose another folder, or remove it.")
    convert_from_pytorch(folder, checkpoint_id=out, unpickle=unpickle)
    print(f"Saved the checkpoint in {out}")


def _bar(total: int | None) -> tqdm:
    return tqdm(total=total, unit="B", unit_scale=True, disable=None)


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
