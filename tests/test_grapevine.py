"""The tree of connections that carries news of ranks."""

import json
import socket
from collections import defaultdict

import torch.distributed as dist

from shardwise.channel.grapevine import Grapevine


def test_news_and_losses_reach_every_level_and_strangers_are_turned_away():
    store, size, heard, lost = dist.HashStore(), 40, defaultdict(list), defaultdict(list)

    def serve(vines, rounds=30):
        for vine in vines * rounds:
            vine.serve(0)

    def start(rank):
        return Grapevine(store, rank, size, heard[rank].append, lost[rank].append)

    earlier = start(0)  # its address is stale by the time the children read it
    earlier._token = "another"
    serve([earlier, *(children := [start(rank) for rank in range(1, size)])])
    earlier.close()
    vines = [start(0), *children]
    address = tuple(json.loads(store.get("shardwise/grapevine/0"))[:2])
    with socket.create_connection(address, 5) as stranger:
        stranger.sendall(b'guess 1\n["lie"]\n')
        serve(vines)
        assert address[0] == "127.0.0.1" and stranger.recv(99) == b""
    assert all(vine._listener is None for vine in vines) and not any(lost.values())

    vines[39].spread(["hello"])
    serve(vines)
    assert all(heard[rank] == [["hello"]] for rank in range(39))
    vines.pop(2).close()
    serve(vines)
    assert {rank for rank, ranks in lost.items() if ranks == [2]} == {0, *range(33, 40)}
    for vine in vines:
        vine.close()
