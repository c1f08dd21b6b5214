"""The integrations. Their libraries do not shard on the CPU, so the peer is their DDP, which holds the whole model."""

import statistics
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import integrations
from benchmarks.engines import floor
from benchmarks.survey.timing import Outcome

ROUNDS, WARM_UP_STEPS, STEPS = 7, 2, 3  # many short rounds, since whole runs take turns


def _bare_loop(case, job):
    model, optimizer = floor(job.model, case.mesh())
    for batch in job.loader(job.data[:: dist.get_world_size()]):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        job.tick()


def _through(way, case):
    batches = map(case.batch, range((WARM_UP_STEPS + STEPS) * dist.get_world_size()))
    data = [{key: rows[index] for key, rows in batch.items()} for batch in batches for index in range(case.size.rows)]
    contenders = {(way, False): [], (way, True): [], (partial(_bare_loop, case), False): []}
    for _ in range(ROUNDS):
        for (run, is_stock), seconds in contenders.items():
            job = integrations.Job(case.model(), data, case.size.rows, is_stock)
            seconds += integrations.step_seconds(run, job, WARM_UP_STEPS)
    ours, peer, bare = (1000 * statistics.median(seconds) for seconds in contenders.values())
    return Outcome({"default": ours}, {"DDP": peer}, bare)


trainer = partial(_through, integrations.transformers_trainer)
accelerate = partial(_through, integrations.accelerate)
lightning = partial(_through, integrations.lightning_trainer)
fabric = partial(_through, integrations.lightning_fabric)
