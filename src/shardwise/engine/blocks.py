"""Choosing the units of a model."""

from collections.abc import Iterator

from torch import nn

from shardwise.engine.module import has_forward
from shardwise.engine.unit import unit_of

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
SMALLEST_UNIT_NUMEL = 1 << 12  # below this, a unit costs more time than it saves memory
LARGEST_BLOCK_SHARE = 0.25
LARGEST_JOINED_NUMEL = 1 << 22


def choose_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that should be units of their own. None contains another."""
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    largest = _size(model) * LARGEST_BLOCK_SHARE
    blocks = _declared_blocks(model, declared, min(largest, LARGEST_JOINED_NUMEL)) or _contained_blocks(model, largest)
    return [block for block in dict.fromkeys(blocks) if _size(block)]


def _declared_blocks(module: nn.Module, class_names: set[str], largest: float) -> list[nn.Module]:
    blocks, holds_entries = [], isinstance(module, _CONTAINERS)
    for child in _unsharded_children(module):
        # Some models also name parts that their parents reach into, such as embeddings; repeated blocks are safe.
        if holds_entries and type(child).__name__ in class_names:
            blocks.append(child)
            continue
        inner = _declared_blocks(child, class_names, largest)
        # A ResNet names each convolution. A small entry that holds several is cheaper as one unit.
        joins = holds_entries and len(inner) > 1 and has_forward(child) and _size(child) <= largest
        blocks += [child] if joins else inner
    return blocks


def _contained_blocks(module: nn.Module, largest: float) -> list[nn.Module]:
    blocks = []
    for child in _unsharded_children(module):
        is_entry = isinstance(module, _CONTAINERS) and has_forward(child)
        # A large entry, such as a stage of a ResNet, is split further if it is itself mostly made of blocks.
        inner = [] if is_entry and _size(child) <= largest else _contained_blocks(child, largest)
        if is_entry and sum(map(_size, inner)) < 0.9 * _size(child):
            inner = [child] if _size(child) >= SMALLEST_UNIT_NUMEL else []
        blocks += inner
    return blocks


def _unsharded_children(module: nn.Module) -> Iterator[nn.Module]:
    return (child for child in module.children() if unit_of(child) is None)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
