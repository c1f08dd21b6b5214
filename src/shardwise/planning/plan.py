"""The planner: a pure function of a model's sizes and the hardware. It assumes AdamW and `auto_shard`'s units."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwise.errors import InputError
from shardwise.host_memory import usable
from shardwise.sizes import GIB, shown_bytes, usable_gpu_memory

CUDA_CONTEXT_BYTES = 3 * GIB // 2  # with what the card lacks of its nominal size
# Only their ratio counts, and it is much the same for other cards.
OPERATIONS_PER_SECOND, LINK_BYTES_PER_SECOND = 500e12, 35e9
TOLERANCE = 0.1
MOST_GPUS = 1 << 16


@dataclass(frozen=True)
class Footprint:
    """A model's sizes. Parameters are counted in values, and activations in bytes for each token."""

    parameters: int
    trained: int
    largest_block: int  # its parameters
    outside_blocks: int
    activations: float  # that all blocks keep for backward
    block_activations: float  # the most that one does
    block_inputs: float  # what all keep under activation checkpointing
    loss: float  # the logits, their gradient and their wider copies
    weight_bytes: int = 4  # of a stored value
    compute_bytes: int = 2


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_memory: int  # of each, as it is sold
    gpus_per_host: int = 8
    host_memory: int | None = None  # None: as much as is needed

    @property
    def gpu_room(self) -> int:
        return usable_gpu_memory(self.gpu_memory - CUDA_CONTEXT_BYTES)

    @property
    def ranks_on_host(self) -> int:
        return min(self.gpus, self.gpus_per_host)


@dataclass(frozen=True)
class Plan:
    """Sizes are bytes on each rank."""

    shard_ranks: int  # the model is sharded over groups of this many, which are replicas of each other
    checkpoints_activations: bool
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    gathered: int  # whole weights and gradients of the units that are running
    loss: int
    peak: int  # with nothing offloaded. It is less than the sum, since gradients grow as activations are freed.
    least_peak: int  # with everything offloaded
    offloaded: int = 0

    def needs_offload(self, hardware: Hardware) -> bool:
        """Also where the estimate comes close, since automatic offload moves nothing that fits."""
        return self.peak > (1 - TOLERANCE) * hardware.gpu_room


def make_plan(
    model: Footprint, hardware: Hardware, tokens: int, accumulates: bool = False, checkpoints: bool | None = None
) -> Plan:
    """The quickest plan that fits, for `tokens` in each rank's forward. Raises, with what would fit, if none does."""
    if plan := _best(model, hardware, tokens, accumulates, checkpoints):
        return plan
    least = _sized(model, hardware.gpus, tokens, accumulates, checkpoints is not False)
    if least.least_peak > hardware.gpu_room:
        cause = f"one step needs {shown_bytes(least.least_peak)} on each GPU that cannot be offloaded"
    else:
        on_host = (least.peak - hardware.gpu_room) * hardware.ranks_on_host
        cause = (
            f"each rank needs {shown_bytes(least.peak)}, of which {shown_bytes(on_host)} for each host would be "
            f"offloaded, but a host has room for {shown_bytes(usable(hardware.host_memory or 0))}"
        )
    remedies = list(_remedies(model, hardware, tokens, accumulates, checkpoints)) or ["GPUs with more memory"]
    raise InputError(
        f"This job cannot fit: {cause}, and a GPU has room for {shown_bytes(hardware.gpu_room)}. "
        f"It would fit with {', or with '.join(remedies)}."
    )


def _best(
    model: Footprint, hardware: Hardware, tokens: int, accumulates: bool, checkpoints: bool | None
) -> Plan | None:
    room, on_host = hardware.gpu_room, hardware.ranks_on_host
    if hardware.gpus > on_host > 1 and hardware.gpus % on_host == 0:  # gathers are quickest within a host
        hybrid = _sized(model, on_host, tokens, accumulates, bool(checkpoints))
        if not hybrid.needs_offload(hardware):
            return hybrid
    choices = (False, True) if checkpoints is None else (checkpoints,)
    sized = (_sized(model, hardware.gpus, tokens, accumulates, choice) for choice in choices)
    plans = [replace(plan, offloaded=max(plan.peak - room, 0)) for plan in sized if plan.least_peak <= room]
    if hardware.host_memory is not None:
        plans = [plan for plan in plans if plan.offloaded * on_host <= usable(hardware.host_memory)]

    def added_seconds(plan: Plan) -> float:
        recomputing = 2 * (model.parameters - model.outside_blocks) * tokens / OPERATIONS_PER_SECOND
        return plan.checkpoints_activations * recomputing + plan.offloaded / LINK_BYTES_PER_SECOND

    return min(plans, key=added_seconds, default=None)


def _sized(model: Footprint, ranks: int, tokens: int, accumulates: bool, checkpoints: bool) -> Plan:
    weights, gradients = (count * model.weight_bytes // ranks for count in (model.parameters, model.trained))
    kept = min(model.block_inputs + model.block_activations, model.activations) if checkpoints else model.activations
    activations, loss, in_block = int(kept * tokens), int(model.loss * tokens), int(model.block_activations * tokens)
    copies = ranks > 1 or model.compute_bytes != model.weight_bytes
    whole_weights = (model.outside_blocks + min(ranks, 2) * model.largest_block) * model.compute_bytes * copies
    unreduced = whole_weights * model.trained // model.parameters
    # Memory peaks at the loss, in the first block of backward, or at its end.
    at_turn = whole_weights + activations + max(loss - in_block * checkpoints, unreduced + in_block // 3)
    at_end = whole_weights + unreduced + in_block
    peak = weights + 2 * gradients + max(at_turn + gradients * accumulates, at_end + gradients)
    sizes = weights, gradients, 2 * gradients, activations, whole_weights + unreduced, loss
    return Plan(ranks, checkpoints, *sizes, peak, max(at_turn, at_end))


def _remedies(
    model: Footprint, hardware: Hardware, tokens: int, accumulates: bool, checkpoints: bool | None
) -> Iterator[str]:
    halvings = range(1, MOST_GPUS.bit_length())
    if checkpoints is False and _best(model, hardware, tokens, accumulates, True):
        yield "activation checkpointing"
    fewer = (tokens >> count for count in halvings if tokens >> count)
    if found := next((count for count in fewer if _best(model, hardware, count, True, checkpoints)), None):
        yield f"{found:,} tokens at a time"
    more = (replace(hardware, gpus=hardware.gpus << count) for count in halvings)
    if larger := next((each for each in more if _best(model, each, tokens, accumulates, checkpoints)), None):
        yield f"{larger.gpus:,} GPUs"
    if model.trained > model.parameters // 2 and _best(replace(model, trained=0), hardware, tokens, False, checkpoints):
        yield "LoRA"
    if unlimited := _best(model, replace(hardware, host_memory=None), tokens, accumulates, checkpoints is not False):
        yield f"{shown_bytes(unlimited.offloaded * hardware.ranks_on_host)} of host memory to spare"
