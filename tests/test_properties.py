"""Layouts, packings and the agreement, on generated cases and without processes."""

import queue
import threading
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise.channel import Channel
from shardwise.engine.agreement import MAX_USED_FLAGS, Agreement, Gather, Message, Op, Ready, Sync
from shardwise.layout import Layout
from shardwise.tensor_parallel.heads import columns_by_rank, from_chunks, to_chunks
from shardwise.transport import Packing


@st.composite
def layouts(draw, ranks):
    shape = draw(st.lists(st.integers(0, 7), min_size=1, max_size=3))
    dim = draw(st.integers(0, len(shape) - 1))
    shape[dim] *= ranks if dim else 1
    return Layout(tuple(shape), ranks, dim)


def counting(layout):
    return torch.arange(float(layout.numel)).view(layout.shape)


@given(st.integers(1, 9).flatmap(layouts))
def test_shards_are_torch_chunks(layout):
    tensor = counting(layout)
    shards = [layout.shard_of(tensor, rank) for rank in range(layout.ranks)]
    assert torch.equal(torch.cat(shards, layout.dim), tensor)
    assert all(map(torch.equal, shards, tensor.chunk(layout.ranks, layout.dim)))
    assert [shard.shape for shard in shards] == [layout.shard_shape(rank) for rank in range(layout.ranks)]


def moved(regrouping, columns):
    if regrouping is None:
        return columns
    assert tuple(map(len, columns)) == regrouping.before
    results = [[0] * length for length in regrouping.after]
    for sender, source, receiver, target, length in regrouping.moves:
        for offset in range(length):
            results[receiver][target + offset] += columns[sender][source + offset]
    return results


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.none() | st.integers(1, 9), st.integers(1, 8))
def test_regrouping_gives_whole_heads_and_takes_each_back_once(head_widths, heads, ranks):
    parts = [width * (heads or 3) for width in head_widths]
    wanted = columns_by_rank(parts, heads, ranks)
    chunks = [list(rows) for rows in map(Layout((sum(parts),), ranks).rows, range(ranks))]
    assert moved(from_chunks(parts, heads, ranks), chunks) == [[c for run in runs for c in run] for runs in wanted]
    for runs in wanted if heads else ():
        (count,) = {len(run) / width for run, width in zip(runs, head_widths, strict=True)}
        assert count in (max(heads // ranks, 1), -(-heads // ranks)) and runs[0].start % head_widths[0] == 0
    back = moved(to_chunks(parts[0], heads, ranks), [list(runs[0]) for runs in wanted])
    assert back == [list(rows) for rows in map(Layout((parts[0],), ranks).rows, range(ranks))]


@given(st.integers(1, 5).flatmap(lambda ranks: st.lists(layouts(ranks), min_size=1, max_size=5)), st.integers(1, 9))
def test_each_row_of_a_packing_holds_that_ranks_shards_and_zeros(several, alone_from):
    tensors = [counting(layout) + 100 * index for index, layout in enumerate(several)]
    with mock.patch("shardwise.transport.packing.COPY_ALONE_FROM_NUMEL", alone_from):
        packings = [Packing(several, rank, torch.float32) for rank in range(several[0].ranks)]
    buffer = torch.ones(len(packings), packings[0].width)
    packings[0].pack(tensors, buffer)
    for rank, packing in enumerate(packings):
        for shard, layout, tensor in zip(packing.shards_in(buffer[rank]), several, tensors, strict=True):
            assert torch.equal(shard, layout.shard_of(tensor, rank))
            shard.zero_()
    assert not buffer.any()


@given(st.builds(Message, st.sampled_from(Op), *(st.integers(0, 2**n - 1) for n in (1, 2, 32, 32, MAX_USED_FLAGS))))
def test_messages_survive_encoding(message):
    assert Message.decode(message.encode()) == message


class QueueChannel(Channel):
    def __init__(self, queues, index):
        self.queues, self.ranks, self.index = queues, range(len(queues)), index

    def post(self, message):
        for inboxes in self.queues:
            inboxes[self.index].put(message)

    def collect(self, doing):
        return b"".join(inbox.get(timeout=10) for inbox in self.queues[self.index])


class Recorder(list):
    def gather(self, bucket, from_nearby):
        self.append(("gather", bucket))

    def reduce(self, bucket, sync, used):
        self.append(("reduce", bucket, used))


@st.composite
def scripts(draw):
    """One rank's backward: gathers, buckets that become ready once each, and how far it runs ahead."""
    steps = [Gather(bucket) for bucket in draw(st.lists(st.integers(1, 5), max_size=14))]
    readies = draw(st.dictionaries(st.integers(1, 5), st.integers(1, 7)))
    steps += [Ready(bucket, Sync.EVERYWHERE, used) for bucket, used in readies.items()]
    return draw(st.permutations(steps)), draw(st.integers(0, 12))


@given(st.lists(scripts(), min_size=2, max_size=4))
def test_all_ranks_act_alike_and_reduce_each_bucket_once(ranks):
    queues = [[queue.Queue() for _ in ranks] for _ in ranks]
    records = [Recorder() for _ in ranks]

    def play(index, steps, lag):
        agreement = Agreement(QueueChannel(queues, index), records[index])
        agreement.prepare()
        agreement.vote(Op.BACKWARD, 0, 0)
        for step in steps:
            agreement.propose(*(([step], []) if isinstance(step, Gather) else ([], [step])))
            agreement.settle(agreement.posted - lag)
        agreement.end()
        records[index].append(("ended",))

    threads = [threading.Thread(target=play, args=(index, *script)) for index, script in enumerate(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    everything, wanted = [step for steps, _ in ranks for step in steps], {}
    for step in everything:
        if isinstance(step, Ready):
            wanted[step.bucket] = wanted.get(step.bucket, 0) | step.used
    record = records[0]
    assert all(other == record for other in records) and record[-1] == ("ended",)
    assert sorted(entry[1:] for entry in record if entry[0] == "reduce") == sorted(wanted.items())
    assert {entry[1] for entry in record if entry[0] == "gather"} == {s.bucket for s in everything if type(s) is Gather}
