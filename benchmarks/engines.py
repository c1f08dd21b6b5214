"""Each contender, at its best settings: takes a plain model and gives (model, optimizer)."""

from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, parallel
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise.engine.blocks import choose_blocks
from shardwise.engine.heap import keep_freed_memory

LEARNING_RATE = 1e-4
fused_adamw = partial(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
our_adamw = partial(shardwise.optim.AdamW, lr=LEARNING_RATE)


def _compute_dtype(mesh):
    return torch.bfloat16 if mesh.device_type == "cuda" else None


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _fully_sharded(library, make_optimizer, model, mesh, **options):
    policy = library.MixedPrecisionPolicy(_compute_dtype(mesh), _compute_dtype(mesh))
    for module in (*choose_blocks(model), model):
        library.fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    return model, make_optimizer(trained(model))


def _fsdp2(model, mesh, **options):
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):  # or its batch norm fails in backward
            buffer.data = buffer.to(_compute_dtype(mesh))
    return _fully_sharded(fsdp, fused_adamw, model, mesh, **options)


def _wrapped(library, make_optimizer, model, mesh, strategy="FULL_SHARD"):
    dtype = _compute_dtype(mesh)
    model = library.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({*map(type, choose_blocks(model))}),
        sharding_strategy=library.ShardingStrategy[strategy],
        device_mesh=mesh if mesh.ndim > 1 else None,
        use_orig_params=len(trained(model)) < len([*model.parameters()]),  # slower, but needed for frozen ones
        mixed_precision=library.MixedPrecision(dtype, dtype) if dtype else None,
        device_id=next(model.parameters()).device,
    )
    return model, make_optimizer(trained(model))


DECODER_PLAN = {
    "embedding": ("RowwiseParallel", {"input_layouts": Replicate()}),
    **{f"blocks.*.{name}": ("ColwiseParallel", {}) for name in ("q", "k", "v", "gate", "up")},
    **{f"blocks.*.{name}": ("RowwiseParallel", {}) for name in ("out", "down")},
    "head": ("ColwiseParallel", {"output_layouts": Replicate()}),
}


def _split(library, sharding_library, make_optimizer, model, grid, styles=DECODER_PLAN):
    plan = {name: getattr(library, style)(**options) for name, (style, options) in styles.items()}
    library.parallelize_module(model.to(_compute_dtype(grid)), grid["tp"], plan, src_data_rank=None)
    if grid["dp"].size() > 1:
        _fully_sharded(sharding_library, list, model, grid["dp"])
    by_mesh = defaultdict(list)  # PyTorch's fused optimizers cannot mix them
    for parameter in model.parameters():
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return model, make_optimizer([{"params": parameters} for parameters in by_mesh.values()])


def autocasting(model, mesh):
    if dtype := _compute_dtype(mesh):
        model.forward = torch.autocast("cuda", dtype)(model.forward)
    return model


def ddp(model, mesh):
    model = DistributedDataParallel(autocasting(model, mesh), gradient_as_bucket_view=True, static_graph=True)
    if dist.get_backend() == "fake":  # its all-reduce gives DDP no result
        model.register_comm_hook(None, _keep_bucket)
    return model, fused_adamw(trained(model))


def _keep_bucket(state, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


class FloorOptimizer:
    """Does a rank's share of AdamW's work, on stand-ins, so the model itself never changes."""

    def __init__(self, model, ranks):
        shares = [p.detach().chunk(ranks)[0].to(torch.float32, copy=True) for p in trained(model)]
        for share in shares:
            share.grad = torch.randn_like(share)
        optimizer = fused_adamw(shares)
        self.step, self.param_groups = optimizer.step, optimizer.param_groups
        self._parameters = trained(model)

    def zero_grad(self):
        for parameter in self._parameters:
            parameter.grad = None


def floor(model, mesh, shares=None):
    keep_freed_memory()  # as shardwise does, so that this stays a floor
    return model.to(_compute_dtype(mesh) or torch.float32), FloorOptimizer(model, shares or dist.get_world_size())


ENGINES = {
    "floor": floor,
    "shardwise": partial(_fully_sharded, shardwise, our_adamw),
    "import-only": partial(_fully_sharded, shardwise, fused_adamw),
    "fsdp2": _fsdp2,
    "wrapper": partial(_wrapped, shardwise, our_adamw),
    "fsdp-wrapper": partial(_wrapped, fsdp, fused_adamw),
    "ddp": ddp,
}
SPLIT_ENGINES = {
    "floor": floor,
    "shardwise": partial(_split, shardwise, shardwise, our_adamw),
    "import-only": partial(_split, shardwise, shardwise, fused_adamw),
    "pytorch": partial(_split, parallel, fsdp, fused_adamw),
}


def _plain(make_optimizer, model, mesh):
    return model, make_optimizer(model.parameters())


def _with_compiled_blocks(model, mesh):
    for block in choose_blocks(model):
        block.compile()
    return _fully_sharded(fsdp, fused_adamw, model, mesh)


def _compiled(mode, step, mesh):
    policy = shardwise.MixedPrecisionPolicy(_compute_dtype(mesh), _compute_dtype(mesh))
    place = {"mesh" if mode == "fully_shard" else "device_mesh": mesh}
    return shardwise.compile(step, parallel_mode=shardwise.DataParallel(mode, mp_policy=policy, **place))


def _in_a_graph(step, mesh):
    """What an expert writes by hand: warm up on a side stream, capture once, then copy in and replay."""
    graph, stream, held = torch.cuda.CUDAGraph(), torch.cuda.Stream(), {}

    def replay(model, optimizer, tokens):
        if not held:
            for group in optimizer.param_groups:
                group["capturable"] = True
            held["tokens"] = tokens.clone()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    step(model, optimizer, held["tokens"])
            with torch.cuda.graph(graph, stream=stream):
                held["loss"] = step(model, optimizer, held["tokens"])
        held["tokens"].copy_(tokens)
        graph.replay()
        return held["loss"].clone()

    return replay


stock_adamw = partial(torch.optim.AdamW, lr=LEARNING_RATE)
STEP_ENGINES = {
    **{name: ENGINES[name] for name in ("floor", "shardwise", "fsdp2", "ddp")},
    "compile": partial(_plain, stock_adamw),
    "compile-replicate": partial(_plain, stock_adamw),
    "fsdp2-blocks": _with_compiled_blocks,
    "fsdp2-graph": ENGINES["fsdp2"],
    "floor-graph": floor,
}
STEP_WRAPPERS = {  # each takes the step's function and the mesh
    "compile": partial(_compiled, "fully_shard"),
    "compile-replicate": partial(_compiled, "replicate"),
    "fsdp2-graph": _in_a_graph,
    "floor-graph": _in_a_graph,
}
_NOT_ON = {"cpu": ("fsdp2-graph", "floor-graph", "fsdp2-blocks"), "cuda": ("floor", "ddp", "compile-replicate")}


def engines_for(row):
    if row.compiles:
        return {name: engine for name, engine in STEP_ENGINES.items() if name not in _NOT_ON[row.device]}
    return SPLIT_ENGINES if row.tensor_parallel > 1 else ENGINES
