"""`launch`, alone and under torchrun."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from ranks import cpu_only

from shardwise import RankError, launch

SCRIPT = """
import torch, shardwise

def train(rank):
    torch.manual_seed(0)
    model = shardwise.fully_shard(torch.nn.Linear(2, 2))
    model(torch.full((1, 2), rank + 1.0)).sum().backward()
    return model.weight.grad.full_tensor().tolist()

assert shardwise.launch(train, 2, device="cpu") == [[[1.5, 1.5], [1.5, 1.5]]] * 2
print("trained")
"""
ON_CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("torchrun", [False, True])
@pytest.mark.usefixtures("quick_starts")
def test_a_script_without_a_main_guard(tmp_path, torchrun):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    prefix = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    prefix += ["--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([sys.executable, *prefix * torchrun, script], capture_output=True, text=True, env=ON_CPU)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("trained") == 1 + torchrun


def test_a_plain_process_is_a_job_of_one_rank():
    code = "import torch, shardwise; print(shardwise.fully_shard(torch.nn.Linear(2, 3))(torch.ones(2)).shape)"
    assert "[3]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.usefixtures("quick_starts")
def test_the_first_real_error_is_raised_and_the_others_are_stopped():
    def work():
        if dist.get_rank() == 1:
            raise KeyError("the real cause")
        dist.all_reduce(torch.ones(1))

    with pytest.raises(KeyError, match="the real cause") as caught:
        launch(work, 2, device="cpu")
    assert "on rank 1" in str(caught.value.__cause__) and "in work" in str(caught.value.__cause__)


@pytest.mark.usefixtures("quick_starts")
def test_a_killed_rank_is_named():
    with pytest.raises(RankError, match="Rank 1 was killed by SIGKILL"):
        launch(lambda rank: os.kill(os.getpid(), signal.SIGKILL) if rank else dist.barrier(), 2, device="cpu")


@pytest.mark.usefixtures("quick_starts")
def test_ranks_end_with_their_parent():
    work = "lambda: (print(os.getpid(), flush=True), time.sleep(100))"
    code = f"import os, time, shardwise; shardwise.launch({work}, 1, device='cpu')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        rank = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        start = time.monotonic()
        assert parent.stdout.read() == b""  # the pipe closes when the rank ends
    assert time.monotonic() - start < 20, rank


@pytest.mark.parametrize(
    ("ranks", "device", "text"), [(0, "cpu", "from 1"), (99, "cuda", "need 99 GPUs"), (1, "tpu", "tpu")]
)
def test_impossible_requests_are_refused(ranks, device, text):
    with pytest.raises(ValueError, match=text):
        launch(print, ranks, device=device)


FORKS = """
import atexit, os, sys, torch, torch.distributed as dist
from shardwise import RankError
from shardwise.launcher import RankPool

def work():
    atexit.register(os.write, 1, b"left ")
    dist.all_reduce(total := torch.tensor(int(os.environ["RANK"]) + 1))
    return total.item(), torch.get_num_threads()

atexit.register(print, "parent")
with RankPool(2, "cpu", lambda rank: {"OMP_NUM_THREADS": "3"}, forks=True) as pool:
    assert pool.run(work) == [(3, 3), (3, 3)]
try:
    RankPool(2, "cpu", forks=True).run(lambda: os._exit(7) if dist.get_rank() else dist.barrier())
except RankError as error:
    print(error)
"""


@cpu_only
def test_forks_are_ranks_like_any_other():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True)
    assert done.stdout == "left left Rank 1 exited with status 7.\nparent\n", done.stderr
