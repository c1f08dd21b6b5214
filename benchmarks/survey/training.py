"""The features that are timed by the training step, and clipping."""

import itertools
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import fsdp

import shardwise
from benchmarks.engines import (
    ENGINES,
    SPLIT_ENGINES,
    STEP_ENGINES,
    STEP_WRAPPERS,
    autocasting,
    floor,
    our_adamw,
    trained,
)
from benchmarks.measure import zero_gradients
from benchmarks.survey.models import styles_for
from benchmarks.survey.timing import Contest

MICRO_BATCHES = 4
OURS = {
    "default": ENGINES["shardwise"],
    "not resharded": partial(ENGINES["shardwise"], reshard_after_forward=False),
}
FSDP2 = {"FSDP2": ENGINES["fsdp2"], "FSDP2, not resharded": partial(ENGINES["fsdp2"], reshard_after_forward=False)}


def _classes(engine, label):
    return {label: engine, f"{label}, not resharded": partial(engine, strategy="SHARD_GRAD_OP")}


FSDP_CLASS = _classes(ENGINES["fsdp-wrapper"], "FSDP class")


def step_of(case, engine, mesh, micro_batches=1, wrap=lambda step, mesh: step):
    is_fake = dist.get_backend() == "fake"

    def train(model, optimizer, batches):
        for batch in batches:
            loss = model(**batch)["loss"]
            loss.backward()
        if is_fake:
            zero_gradients(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    replica = dist.get_rank() // (mesh["tp"].size() if "tp" in mesh.mesh_dim_names else 1)
    batches = [case.batch(replica * micro_batches + index) for index in range(micro_batches)]
    return partial(wrap(train, mesh), *engine(case.model(), mesh), batches)


def _steps(case, mesh, ours, peers, floor=floor, **options):
    def made(engines):
        return {name: step_of(case, engine, mesh, **options) for name, engine in engines.items()}

    return Contest(made(ours), made(peers), step_of(case, floor, mesh, **options))


def fully_shard(case):
    return _steps(case, case.mesh(), OURS, FSDP2 | FSDP_CLASS)


def wrapper(case):
    return _steps(case, case.mesh(), _classes(ENGINES["wrapper"], "default"), FSDP_CLASS)


def replicate(case):
    def ours(model, mesh):
        return shardwise.replicate(autocasting(model, mesh), device_mesh=mesh), our_adamw(trained(model))

    return _steps(case, case.mesh(), {"default": ours}, {"DDP": ENGINES["ddp"]}, partial(floor, shares=1))


def accumulation(case):
    return _steps(case, case.mesh(), OURS, FSDP2 | FSDP_CLASS, micro_batches=MICRO_BATCHES)


def hybrid(case):
    shard = dist.get_world_size() // 2
    peers = FSDP2 | {"FSDP class": partial(ENGINES["fsdp-wrapper"], strategy="HYBRID_SHARD")}
    return _steps(case, case.mesh(replicate=2, shard=shard), OURS, peers, partial(floor, shares=shard))


def _split(case, replicas):
    ours, peer = (partial(SPLIT_ENGINES[name], styles=styles_for(case.model())) for name in ("shardwise", "pytorch"))
    mesh = case.mesh(dp=replicas, tp=dist.get_world_size() // replicas)
    return _steps(case, mesh, {"default": ours}, {"PyTorch": peer})


tensor_parallel, grid = partial(_split, replicas=1), partial(_split, replicas=2)


def offload(case):
    ours = {
        "CPUOffloadPolicy": partial(ENGINES["shardwise"], offload_policy=shardwise.CPUOffloadPolicy()),
    }
    peers = {name: partial(engine, offload_policy=fsdp.CPUOffloadPolicy()) for name, engine in FSDP2.items()}
    return _steps(case, case.mesh(), ours, peers)


def compiled(case):
    contest = _steps(case, mesh := case.mesh(), {}, FSDP2 | FSDP_CLASS)
    contest.ours["default"] = step_of(case, STEP_ENGINES["compile"], mesh, wrap=STEP_WRAPPERS["compile"])
    contest.warm_up = 6
    return contest


def clipping(case):
    def clipper(engine, clip):
        model, optimizer = engine(case.model(), case.mesh())
        model(**case.batch(dist.get_rank()))["loss"].backward()
        parameters = optimizer.param_groups[0]["params"]
        limits = (1e-3 * 0.9**turn for turn in itertools.count())  # so that each turn does scale

        def work():
            norm = clip(model, parameters, next(limits))
            return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

        return work

    def by(function):
        return lambda model, parameters, limit: function(parameters, limit, foreach=True)

    stock = by(torch.nn.utils.clip_grad_norm_)
    peers = {
        "FSDP2": clipper(ENGINES["fsdp2"], stock),
        "FSDP class": clipper(ENGINES["fsdp-wrapper"], lambda model, _, limit: model.clip_grad_norm_(limit)),
    }
    return Contest(
        {"default": clipper(ENGINES["shardwise"], by(shardwise.clip_grad_norm_))}, peers, clipper(floor, stock)
    )
