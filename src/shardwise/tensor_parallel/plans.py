"""Choosing a tensor-parallel plan for a model."""

import copy
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.distributed.tensor import Replicate

from shardwise import _torch
from shardwise.tensor_parallel.layers import Kind, SplitForward, matrix_of
from shardwise.tensor_parallel.parallelize import Match, find_modules
from shardwise.tensor_parallel.styles import ColwiseParallel, MatrixStyle, RowwiseParallel, SequenceParallel

Plan = dict[str, Any]

_gathering = partial(ColwiseParallel, output_layouts=Replicate())
_scattering = partial(RowwiseParallel, input_layouts=Replicate())

_STYLES_BY_NAME: dict[str, Callable[[], Any]] = {  # transformers' names
    "colwise": ColwiseParallel,
    "colwise_gather_output": _gathering,
    "colwise_rep": _gathering,
    "embedding_colwise": _gathering,
    "embedding_rowwise": _scattering,
    "packed_colwise": partial(ColwiseParallel, fused=2),
    "replicated_with_grad_allreduce": partial(SequenceParallel, sequence_dim=0, use_local_output=True),
    "rowwise": RowwiseParallel,
    "rowwise_rep": _scattering,
    "rowwise_split_input": _scattering,
}

# Calls that treat each feature alone.
_FEATUREWISE_MODULES = (nn.Dropout, nn.ELU, nn.GELU, nn.Identity, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.SiLU, nn.Tanh)
_FEATUREWISE_CALLS = {
    *(F.dropout, F.elu, F.gelu, F.leaky_relu, F.mish, F.relu, F.silu, torch.relu, torch.sigmoid, torch.tanh),
    *(operator.add, operator.mul, operator.pow, "pow", "relu", "sigmoid", "square", "tanh"),
}


def choose_plan(model: nn.Module) -> Plan:
    """The model's own `tp_plan` if it has one, or else a plan that is right whatever its forward does."""
    plan: Plan = {}
    undecided = [("", model)]
    for name, module in model.named_modules():
        if isinstance(declared := getattr(module, "tp_plan", None), Mapping) and declared:
            found = _declared_plan(Match(name, module, None), declared)
            if len(found[0]) + len(found[1]) > 1 or not _is_from_transformers(module):  # some name only the head
                plan, undecided = found
            break
    chosen = {
        _joined(name, child): style
        for prefix, top in undecided
        for name, module in top.named_modules(prefix=prefix)
        for child, style in (_gpt2_styles(module) or _proven_styles(module)).items()
    }
    return {**plan, **_without_conflicts(model, chosen)}


def _declared_plan(top: Match, declared: Mapping[str, Any]) -> tuple[Plan, list[tuple[str, nn.Module]]]:
    """Also gives the modules in which it cannot be followed. A module's layers are split together or not at all."""
    plan, families, undecided = {}, defaultdict(list), {}
    for pattern, wanted in declared.items():
        parents, _, last = pattern.rpartition(".")
        make = _STYLES_BY_NAME.get(wanted) if isinstance(wanted, str) else partial(copy.copy, wanted)
        if not _is_from_transformers(top.module):
            if make is None:
                raise ValueError(f"tp_plan has the unknown style '{wanted}'. Choose from {list(_STYLES_BY_NAME)}.")
            plan[_joined(top.name, pattern)] = make()
            continue
        for parent in find_modules(top, parents) if wanted != "replicate" else ():
            if last in _torch.parameter_table(parent.module):
                undecided[parent.name] = parent.module
            for match in find_modules(parent, last):
                if make is None or (isinstance(make(), MatrixStyle) and matrix_of(match.module) is None):
                    undecided[parent.name] = parent.module
                else:
                    plan[match.name] = make()
                    families[parent].append(match)
    for parent, matches in families.items():
        # Some plans leave out a parameter that acts on split activations, such as a norm for each head.
        planned = {parameter for match in matches for parameter in match.module.parameters()}
        if any(_is_paired(plan[match.name]) for match in matches) and set(parent.module.parameters()) - planned:
            undecided[parent.name] = parent.module
    prefixes = tuple(_joined(name, "") for name in undecided)
    return {name: style for name, style in plan.items() if not name.startswith(prefixes)}, list(undecided.items())


def _is_from_transformers(module: nn.Module) -> bool:
    return any(base.__module__.startswith("transformers.") for base in type(module).__mro__)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _gpt2_styles(module: nn.Module) -> Plan:
    """transformers has no plan for GPT-2, whose attention has Q, K and V in one matrix."""
    kind = type(module)
    if not kind.__module__.startswith("transformers.") or getattr(module, "is_cross_attention", False):
        return {}
    plan: Plan = {
        "GPT2Attention": {"c_attn": ColwiseParallel(fused=3), "c_proj": RowwiseParallel()},
        "GPT2MLP": {"c_fc": ColwiseParallel(), "c_proj": RowwiseParallel()},
    }.get(kind.__name__, {})
    return plan if all(matrix_of(module.get_submodule(name)) for name in plan) else {}


def _proven_styles(module: nn.Module) -> Plan:
    """Pairs of layers with only featurewise calls between them, and the other layers with gathered outputs."""
    matrices = {name: matrix_of(child) for name, child in module.named_children()}
    linears = {name for name, m in matrices.items() if m and m.kind is not Kind.EMBEDDING and not m.has_own_forward}
    linears -= {name for name in linears if isinstance(module.get_submodule(name).forward, SplitForward)}
    linears -= _names_beside_weight(type(module)) if linears else set()
    plan: Plan = {name: _gathering() for name in matrices if name in linears}
    for columns, row in _pairs(module, linears) if len(linears) > 1 else ():
        plan.update({name: ColwiseParallel() for name in columns}, **{row: RowwiseParallel()})
    return plan


def _names_beside_weight(kind: type) -> set[str]:
    """The names in those of a class's forward methods that may use a layer's weight without calling the layer."""
    methods = (inspect.unwrap(getattr(kind, name)) for name in dir(kind) if "forward" in name)
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    return {name for code in codes if "weight" in code.co_names for name in code.co_names}


def _pairs(module: nn.Module, linears: set[str]) -> Iterator[tuple[list[str], str]]:
    calls = [node for node in _trace(module) if node.op == "call_module"]
    once = {node for node in calls if node.target in linears and sum(n.target == node.target for n in calls) == 1}
    for row in [node for node in calls if node in once]:
        between, columns, waiting = {row}, set(), list(row.all_input_nodes)
        while waiting and (waiting[-1] in once or _is_featurewise(waiting[-1], module)):
            if (node := waiting.pop()) in once:
                columns.add(node)
            elif node not in between:
                between.add(node)
                waiting += node.all_input_nodes
        stays_inside = all(user in between for node in (between | columns) - {row} for user in node.users)
        widths = {matrix.outputs for node in columns if (matrix := matrix_of(module.get_submodule(str(node.target))))}
        if not waiting and stays_inside and len(widths) == 1:
            once -= {row, *columns}
            yield [str(node.target) for node in columns], str(row.target)


def _is_featurewise(node: fx.Node, module: nn.Module) -> bool:
    if node.op == "call_module":
        return type(module.get_submodule(str(node.target))) in _FEATUREWISE_MODULES
    return node.op.startswith("call_") and node.target in _FEATUREWISE_CALLS


def _trace(module: nn.Module) -> list[fx.Node]:
    """The calls in a forward of one argument, or none if they depend on the data. The children do not run."""
    if len(inspect.signature(module.forward).parameters) != 1 or "forward" in vars(module):
        return []
    tracer, twin = fx.proxy.GraphAppendingTracer(fx.Graph()), object.__new__(type(module))
    vars(twin).update({key: copy.copy(v) if isinstance(v, list | dict | set) else v for key, v in vars(module).items()})

    def call(name: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, args, kwargs)

    children: Any = _torch.child_table(twin)
    children.update({name: partial(call, name) for name in children})
    try:
        output = twin.forward(tracer.create_proxy("placeholder", "input", (), {}))
        tracer.create_proxy("output", "output", (output, [v for v in vars(twin).values() if type(v) is fx.Proxy]), {})
    except Exception:  # the model's own code, which may fail in any way on a stand-in
        return []
    return list(tracer.graph.nodes)


def _without_conflicts(model: nn.Module, plan: Plan) -> Plan:
    """A layer that is used in two places gathers its output, and one tied to another kind of module stays whole."""
    holders = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[parameter].append(name.rpartition(".")[0])
    left_out: set[str] = set()
    for names in (names for names in holders.values() if len(names) > 1):
        parents = {name.rpartition(".")[0] for name in names if name in plan and _is_paired(plan[name])}
        plan.update({name: _gathering() for name in plan if name.rpartition(".")[0] in parents})
        left_out.update(() if all(matrix_of(model.get_submodule(name)) for name in names) else names)
    by_module = {model.get_submodule(name): (name, style) for name, style in plan.items() if name not in left_out}
    return dict(by_module.values())


def _is_paired(style: Any) -> bool:
    return isinstance(style, MatrixStyle) and (style.input_layouts[0].is_shard() or style.output_layouts[0].is_shard())
