"""State dicts and checkpoints, of a model with AdamW's state."""

import itertools
import os
from functools import partial

import torch.distributed as dist
from torch.distributed import checkpoint as their_files
from torch.distributed.checkpoint import state_dict as their_dicts

from benchmarks.engines import ENGINES, fused_adamw, trained
from benchmarks.survey.timing import Contest
from benchmarks.survey.training import step_of
from shardwise import checkpoint as ours
from shardwise.containers import find_tensors


def _trained(case, engine):
    (step := step_of(case, ENGINES[engine], case.mesh()))()
    return step.args[:2]


def _contest(case, prepare, floor=None):
    """`prepare` takes a library's dict functions, its file functions, a model and an optimizer, and gives the work."""

    def contender(dicts, files, engine):
        work = prepare(dicts, files, *_trained(case, engine))
        return lambda: work() and None

    peer = contender(their_dicts, their_files, "fsdp2")
    return Contest({"default": contender(ours, ours, "shardwise")}, {"FSDP2": peer}, floor, warm_up=1)


def _getter(dicts, model, optimizer, **options):
    return partial(dicts.get_state_dict, model, optimizer, options=dicts.StateDictOptions(**options))


def _plain_dicts(case):
    """A plain model and optimizer, each of whose tensors is cut to a rank's share."""
    model = case.model()
    for parameter in model.parameters():
        parameter.data = parameter.data.chunk(dist.get_world_size())[0].clone()
        parameter.grad = parameter.data.clone()
    (optimizer := fused_adamw(trained(model))).step()

    def work():
        for each in (model, optimizer):
            each.load_state_dict(each.state_dict())

    return work


def _get_and_set(case, **options):
    def prepare(dicts, files, model, optimizer):
        def work():
            weights, moments = _getter(dicts, model, optimizer, **options)()
            chosen = dicts.StateDictOptions(**options)
            dicts.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=chosen)

        return work

    return _contest(case, prepare, _plain_dicts(case))


sharded_dicts, whole_dicts = _get_and_set, partial(_get_and_set, full_state_dict=True)


def _state(dicts, model, optimizer):
    return dict(zip(("model", "optim"), dicts.get_state_dict(model, optimizer), strict=True))


def _bare_write(case):
    """The work writes a new file each time, as a save does, and gives its path."""
    state = _state(ours, *_trained(case, "shardwise"))
    data = os.urandom(sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in find_tensors(state)))
    paths = (case.folder / f"bare-{dist.get_rank()}-{turn}" for turn in itertools.count())

    def write():
        with (path := next(paths)).open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())
        return path

    return write


def save(case):
    def prepare(dicts, files, model, optimizer):
        folders = (case.folder / f"{files.__name__}-{turn}" for turn in itertools.count())
        return lambda: files.save(_state(dicts, model, optimizer), checkpoint_id=next(folders))

    return _contest(case, prepare, _bare_write(case))


def load(case):
    def prepare(dicts, files, model, optimizer):
        files.save(_state(dicts, model, optimizer), checkpoint_id=(folder := case.folder / files.__name__))

        def work():
            if files is ours:  # which takes them as they are
                return files.load({"model": model, "optim": optimizer}, checkpoint_id=folder)
            files.load(state := _state(dicts, model, optimizer), checkpoint_id=folder)
            return dicts.set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
            )

        return work

    path = _bare_write(case)()
    buffer = bytearray(path.stat().st_size)

    def read():
        with path.open("rb", buffering=0) as file:
            file.readinto(buffer)

    return _contest(case, prepare, read)
