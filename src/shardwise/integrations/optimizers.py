"""Fitting an optimizer that the user has built to a model that is sharded for them."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.offload import check_optimizer_fits
from shardwise.optim import AdamW
from shardwise.step.adoption import move_optimizer, present_form


def adopt_optimizer(optimizer: Optimizer) -> None:
    """In place, since schedulers and the user refer to it."""
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    successors = {old: new for old in held if (new := present_form(old)) is not old}
    move_optimizer(optimizer, successors, defaultdict(lambda: "a parameter"))
    if type(optimizer) is torch.optim.AdamW and not optimizer.defaults["differentiable"]:
        _run_on_local_shards(optimizer)


def _run_on_local_shards(optimizer: Any) -> None:
    """The results stay PyTorch's, so no step is skipped."""
    wrapped_step = vars(optimizer).get("step")
    if wrapped_step is not None and not hasattr(wrapped_step, "_wrapped_by_lr_sched"):
        return  # someone else's, which must go on running
    vars(optimizer).update({**vars(AdamW([torch.empty(0)], max_skipped_steps=None)), **vars(optimizer)})
    optimizer.__class__ = AdamW
    check_optimizer_fits(optimizer)
    if wrapped_step is not None:  # a scheduler has wrapped PyTorch's method, so have one wrap ours
        del optimizer.step
        groups, optimizer.param_groups = optimizer.param_groups, []
        torch.optim.lr_scheduler.LambdaLR(optimizer, [])
        optimizer.param_groups = groups
