"""What changes when the ranks are many."""

from unittest import mock

import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import ONE_MODE, on_ranks
from test_transports import this_device

from shardwise.channel import MAX_OUTSTANDING, MESSAGE_BYTES, gloo, open_channel


@given(st.integers(1, 4096))
def test_whole_hosts_stand_nearly_in_a_square(hosts):
    size, width = 8 * hosts, gloo.row_width(8 * hosts)
    assert size % width == 0
    assert size <= gloo.MOST_IN_ONE_HOP or width + size // width <= hosts + 8


@on_ranks(4, modes=ONE_MODE)
def test_rounds_of_two_hops_arrive_in_order_while_a_rank_is_busy(rank):
    with mock.patch.object(gloo, "MOST_IN_ONE_HOP", 1):
        channel = open_channel([dist.group.WORLD], this_device(), "gloo")
        assert gloo.row_width(4) == 2
    for number in range(MAX_OUTSTANDING):
        channel.post(bytes([number + rank]) * MESSAGE_BYTES)
    if rank % 3:
        dist.barrier()  # which the others reach only once this rank has passed their rounds on
    for number in range(MAX_OUTSTANDING):
        assert channel.collect("testing") == b"".join(bytes([number + other]) * MESSAGE_BYTES for other in range(4))
    if not rank % 3:
        dist.barrier()
