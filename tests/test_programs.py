"""Generated programs, each compared with a plain model."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from models import pair, random
from parity import assert_same_gradients, assert_same_weights, backward_both
from ranks import USUAL_MODES, run_on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardwise import FSDPModule, fully_shard, replicate

RANKS = 3
LOSSES = ["output", "two forwards", "two backwards", "side only", "penalty", "reads a weight"]
places = st.integers(0, 30)  # taken modulo the number of modules or children


def nodes(children):
    return st.fixed_dictionaries(
        {
            "unit": st.sampled_from(["shard", "none", "keep", "replicate"]),
            "children": children,
            "lists_children": st.sampled_from([False, False, True]),  # as one unit, whatever their own choice
            "routes": st.lists(st.lists(places, max_size=3), min_size=RANKS, max_size=RANKS),
            "call": st.sampled_from(["plainly", "in place", "in a dict", "recomputed", "for its side loss"]),
            "reads": st.none() | places,  # another module's weight
            "has_side_loss": st.booleans(),
        }
    )


leaves = nodes(st.just([]))
programs = st.fixed_dictionaries(
    {
        "tree": nodes(st.lists(leaves | nodes(st.lists(leaves, min_size=1, max_size=2)), min_size=1, max_size=3)),
        "ties": st.lists(st.tuples(places, places), max_size=2),
        "steps": st.lists(
            st.fixed_dictionaries(
                {
                    "frozen": st.sets(places, max_size=3),
                    "syncs": st.lists(st.booleans(), max_size=2),  # of the backwards before the last
                    "loss": st.sampled_from(LOSSES),
                    "evaluates": st.sampled_from([None, torch.no_grad, torch.inference_mode]),
                }
            ),
            min_size=1,
            max_size=2,
        ),
    }
)


class Node(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, self.linear, self.gate = spec, nn.Linear(4, 4), nn.Parameter(torch.tensor(0.5))
        self.inner = nn.ModuleList(map(Node, spec["children"]))

    def forward(self, x, run):
        x = x["x"] if isinstance(x, dict) else x
        hidden = self.linear(x).tanh()
        x = x + self.gate * hidden
        for place in self.spec["routes"][run.turn] if self.inner else ():
            x = run.call(self.inner[place % len(self.inner)], x)
        if self.spec["reads"] is not None:
            x = x + (x @ run.node(self.spec["reads"]).linear.weight.t()).sin()
        if self.spec["has_side_loss"] and not run.is_recomputable:
            run.side_losses.append(self.linear(hidden).square().mean())
        return (x / 2).view(-1, 4)  # small, or deep programs would blow up; and the caller may change it in place


class Run:
    """One forward's state. It is no container, so the engine does not look into it."""

    def __init__(self, net, turn, is_recomputable=False):
        self.net, self.turn, self.is_recomputable, self.side_losses = net, turn, is_recomputable, []

    def node(self, place):
        return (all_nodes := nodes_of(self.net))[place % len(all_nodes)]

    def call(self, child, x):
        match child.spec["call"]:
            case "in place":
                return child(x, self).mul_(0.5)
            case "in a dict":
                return child({"x": x}, self)
            case "recomputed":
                return checkpoint(child, x, Run(self.net, self.turn, True), use_reentrant=False)
            case "for its side loss":
                return (child(x, self), x)[1]
        return child(x, self)


def nodes_of(net):
    return [module for module in net.modules() if isinstance(module, Node)]


def loss_of(kind, net, step, rank):
    x, run = random(2, 4, seed=10 * step + rank).double().requires_grad_(), Run(net, (rank + step) % RANKS)
    output = net(x, run)
    loss = output.square().mean() + sum(run.side_losses)
    match kind:
        case "two forwards":
            return loss + net(output, Run(net, rank)).sin().mean()
        case "two backwards" if torch.is_grad_enabled():  # the first forward's comes first
            later = net(x.detach().requires_grad_(), Run(net, rank)).sin().mean()
            (loss / (1 if isinstance(net, FSDPModule) else RANKS)).backward()
            return later
        case "side only":
            return sum(run.side_losses) if run.side_losses else loss
        case "penalty" if torch.is_grad_enabled():
            return loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
        case "reads a weight":
            # Reading one that only some ranks have kept gathered is refused.
            is_kept = any(node.spec["unit"] in ("keep", "replicate") for node in nodes_of(net)[1:])
            return loss + (output @ run.node(0 if is_kept else -1).linear.weight).sin().mean()
    return loss


def run_program(tree, ties, steps):
    nets = model, plain = pair(lambda: Node(tree).double())
    for net in nets:
        for first, second in ties:
            Run(net, 0).node(first).linear.weight = Run(net, 0).node(second).linear.weight
    listed = {child for node in nodes_of(model) if node.spec["lists_children"] for child in node.inner}
    for node in reversed(nodes_of(model)):
        if node.spec["lists_children"] and node.inner:
            fully_shard(list(node.inner))
        if node in listed:
            continue
        if node.spec["unit"] == "replicate":
            replicate(node, bucket_cap_mb=1e-4)
        elif node.spec["unit"] != "none" or node is model:
            fully_shard(node, reshard_after_forward={"shard": True, "keep": False}.get(node.spec["unit"]))
    optimizers, rank = [torch.optim.SGD(net.parameters(), lr=0.01) for net in nets], dist.get_rank()
    for step in steps:
        for net in nets:
            net.requires_grad_(True)
            for place in step["frozen"]:
                Run(net, 0).node(place).linear.requires_grad_(False)
        for number, syncs in enumerate([*step["syncs"], True]):
            model.set_requires_gradient_sync(syncs)
            backward_both(model, plain, number, partial(loss_of, step["loss"]))
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        if step["evaluates"]:
            with step["evaluates"]():
                assert_close(*(loss_of(step["loss"], net, 0, rank) for net in nets))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("mode", USUAL_MODES)
def test_any_program_matches_the_plain_model(mode):
    @seed(USUAL_MODES.index(mode))
    # No shrinking, since each failure restarts the ranks.
    @settings(max_examples=int(os.environ.get("SHARDWISE_TEST_PROGRAMS", 30)), phases=[Phase.generate])
    @given(programs)
    def check(program):
        run_on_ranks(RANKS, mode, partial(run_program, **program))

    check()
