"""`parallelize_module`: finds the modules that a plan names, and applies their styles."""

import copy
import difflib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from shardwise import _torch
from shardwise.channel.likeness import check_tensors_alike
from shardwise.engine.claiming import managed_parameters_of
from shardwise.mesh import device_of
from shardwise.tensor_parallel import preparing, styles
from shardwise.tensor_parallel.group import group_for
from shardwise.tensor_parallel.heads import infer_heads
from shardwise.tensor_parallel.layers import ColumnForward, SplitForward, matrix_of
from shardwise.tensor_parallel.styles import ColwiseParallel, MatrixStyle, RowwiseParallel, SequenceParallel
from shardwise.tensor_parallel.weights import successor_of

_BUILT_IN_STYLES = (
    MatrixStyle,
    SequenceParallel,
    preparing.PrepareModuleInput,
    preparing.PrepareModuleOutput,
    preparing.PrepareModuleInputOutput,
)


class Match(NamedTuple):
    name: str
    module: nn.Module
    parent: nn.Module | None


def parallelize_module[Module: nn.Module](
    module: Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: Any = None,
    *,
    src_data_rank: int | None = 0,
) -> Module:
    """Split parts of a module among the ranks of a 1D mesh, in place. Do this before `fully_shard`.

    Args:
        module: The module. The mesh's ranks must give it the same inputs.
        device_mesh: A 1D mesh, or the last dimension of a larger one; by default that of a `with mesh:` block.
        parallelize_plan: A style for `module` itself, or a dict from the names of modules inside it to styles.
            Each dotted part of a name may be a pattern, as in "layers.*.mlp.up".
        src_data_rank: The rank in the mesh whose weights are split, or None for each rank to cut its own.
    """
    mesh = _checked_mesh(_torch.current_mesh() if device_mesh is None else device_mesh)
    if parallelize_plan is None:
        raise ValueError("parallelize_module needs a plan. To have one chosen, use auto_shard(tensor_parallel=N).")
    entries = list(_entries(Match("", module, None), parallelize_plan, src_data_rank))
    _check(entries)
    _keep_heads_whole(entries)

    if src_data_rank is not None:  # the weights are about to be sent
        sent = (each for match, _ in entries for each in match.module.named_parameters(match.name))
        check_tensors_alike(sent, mesh.get_all_groups(), device_of(mesh))
    group = group_for(mesh)
    group.streams.align("parallelize_module")
    for match, style in entries:
        result = style._apply(match.module, mesh)
        if match.module is module and isinstance(result, nn.Module):
            module = result  # type: ignore[assignment]
        if isinstance(getattr(match.parent, "split_size", None), int) and getattr(style, "fused", 1) != 1:
            _follow_split_size(match)
    _split_tied_modules(module, mesh)
    module.register_forward_pre_hook(group.before_forward, prepend=True)
    module.register_forward_hook(group.after_forward, always_call=True)
    return module


def find_modules(top: Match, pattern: str) -> list[Match]:
    matches = [top]
    for part in pattern.split(".") if pattern else ():
        matches = [
            Match(f"{prefix}.{name}".lstrip("."), child, parent)
            for prefix, parent, _ in matches
            for name, child in _torch.child_table(parent).items()
            if child is not None and fnmatchcase(name, part)
        ]
    return matches


def _checked_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        raise ValueError("parallelize_module needs a device_mesh.")
    if mesh.ndim != 1:
        raise ValueError(f'Tensor parallelism takes a 1D mesh, but got {mesh}. Pass a slice, such as mesh["tp"].')
    parent = _torch.root_mesh(mesh)
    names, (name,) = parent.mesh_dim_names or (), mesh.mesh_dim_names or (None,)
    if name in names and mesh.size() > 1 and max(parent.shape[names.index(name) + 1 :], default=1) > 1:
        raise RuntimeError(
            f"Found TP device_mesh on the {names.index(name)} dimension of its parent mesh, {names}. Tensor "
            "parallelism must be innermost, where ranks are neighbours. Make it the mesh's last dimension."
        )
    return mesh


def _entries(top: Match, plan: Any, source_rank: int | None) -> Iterator[tuple[Match, Any]]:
    if not isinstance(plan, Mapping):
        yield top, _own_copy(plan, top.name, source_rank)
        return
    for pattern, inner in plan.items():
        if not isinstance(pattern, str):
            raise TypeError(f"The keys of a plan are modules' names, but one is a {type(pattern).__name__}.")
        if not (matches := find_modules(top, pattern)):
            raise ValueError(f"The plan's key '{pattern}' matches no module. {_nearest_names(top.module, pattern)}")
        for match in {match.module: match for match in matches}.values():
            yield from _entries(match, inner, source_rank)


def _nearest_names(module: nn.Module, pattern: str) -> str:
    names = [name for name, _ in module.named_modules() if name]
    names = [re.sub(r"\b\d+\b", "*", name) for name in names] if "*" in pattern else names
    nearest = difflib.get_close_matches(pattern, dict.fromkeys(names), n=3, cutoff=0)
    return f"The nearest names are {nearest}." if nearest else f"This {type(module).__name__} has no modules inside."


def _own_copy(style: Any, name: str, source_rank: int | None) -> Any:
    """Styles may be shared between keys and calls, so what is set here goes on a copy."""
    if isinstance(style, type | nn.Module) or not callable(getattr(style, "_apply", None)):
        raise TypeError(f"The plan for '{name}' must be a style, such as ColwiseParallel(), but is {style!r}.")
    if _torch.is_tensor_parallel_style(style):
        style = _translated(style)
    if isinstance(style, _BUILT_IN_STYLES):
        style = copy.copy(style)
        style.module_name = name
    style.src_data_rank = source_rank
    return style


def _translated(theirs: Any) -> Any:
    """Our style with the settings of one of PyTorch's."""
    name, settings = type(theirs).__name__, dict(vars(theirs))
    if name == "SequenceParallel":
        settings["sequence_dim"] = theirs.sequence_sharding[0].dim
    elif name == "PrepareModuleInputOutput":
        inputs, outputs = vars(theirs.prepare_module_input), vars(theirs.prepare_module_output)
        settings = {**inputs, "use_local_input": inputs["use_local_output"], **outputs}
    elif name in ("ColwiseParallel", "RowwiseParallel"):
        settings.update(input_layouts=theirs.input_layouts[0], output_layouts=theirs.output_layouts[0])
    if (ours := getattr(styles, name, None) or getattr(preparing, name, None)) is None:
        raise TypeError(f"PyTorch's {name} has no counterpart here. Write it as a ParallelStyle of your own.")
    return ours(**{key: settings[key] for key in inspect.signature(ours).parameters if key in settings})


def _check(entries: list[tuple[Match, Any]]) -> None:
    """Refuse a bad plan while the model is still unchanged."""
    planned = set()
    for match, style in entries:
        if not isinstance(style, MatrixStyle | SequenceParallel):
            continue
        module, forward = match.module, match.module.forward
        if module in planned or (isinstance(forward, SplitForward) and not forward.is_implied):
            raise ValueError(f"{style.label(module)} would be split twice. Name each module once.")
        if any(map(managed_parameters_of, module.modules())):
            raise ValueError(f"{style.label(module)} is already sharded. Call parallelize_module before fully_shard.")
        if isinstance(style, MatrixStyle):
            style.check(module)
        planned.add(module)


def _keep_heads_whole(entries: list[tuple[Match, Any]]) -> None:
    families: dict[nn.Module, tuple[dict, dict]] = defaultdict(lambda: ({}, {}))
    for (_, module, parent), style in entries:
        if parent is not None and isinstance(style, MatrixStyle):
            parts = style.parts(style.check(module))
            if isinstance(style, ColwiseParallel) and style.output_layouts[0].is_shard():
                families[parent][0][style] = parts
            elif isinstance(style, RowwiseParallel) and style.input_layouts[0].is_shard():
                families[parent][1][style] = parts[0]
    for parent, (columns, rows) in families.items():
        if not any(style.heads for style in (*columns, *rows)):
            for style, heads in infer_heads(parent, columns, rows).items():
                style.heads = heads


def _follow_split_size(match: Match) -> None:
    """GPT-2's attention cuts its fused output by a stored width, unless the user has already made that local."""
    layer: Any = match.module.forward
    if isinstance(layer, ColumnForward) and match.parent is not None:
        whole: Any = match.parent.split_size
        local = whole * layer.local_width // layer.matrix.outputs
        if layer.placing.target == -1 and not layer.placing.wraps:
            match.parent.register_forward_pre_hook(partial(_set_split_size, whole, local))


def _set_split_size(whole: int, local: int, module: Any, args: tuple) -> None:
    if module.split_size == whole:
        module.split_size = local


def _split_tied_modules(root: nn.Module, mesh: DeviceMesh) -> None:
    """A module that shares a split weight is split too, with whole inputs and outputs, so that the tie lasts."""
    for name, module in root.named_modules():
        for attribute, parameter in list(_torch.parameter_table(module).items()):
            if parameter is None or (split := successor_of(parameter)) is None or split is parameter:
                continue
            (placement,), matrix = split.placements, matrix_of(module)
            if matrix is None or attribute != "weight" or not isinstance(placement, Shard):
                raise ValueError(f"'{name}.{attribute}' is tied to a split parameter. Give its module a style too.")
            by = ColwiseParallel if placement.dim == matrix.output_dim else RowwiseParallel
            _own_copy(by(input_layouts=Replicate(), output_layouts=Replicate()), name, None)._apply(module, mesh)
            module.forward.is_implied = True  # type: ignore[attr-defined]
