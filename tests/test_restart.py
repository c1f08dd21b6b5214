"""A job on two hosts under `torchrun` loses a rank, restarts and resumes."""

import os
import shlex
import shutil
import socket
import subprocess
import sys

import pytest
from forks import python_command
from ranks import cpu_only, pool_of
from torch.testing import assert_close

from shardwise.checkpoint import load

JOB = """
import os, pathlib, signal, sys, torch, torch.distributed as dist, shardwise
from models import Net, build, net_loss, shard
from shardwise.checkpoint import RandomState, async_save, load, save

def train(folder, dies):
    model = build(Net)
    optimizer = shardwise.optim.AdamW(shard(*model.blocks, model).parameters())
    torch.manual_seed(rank := dist.get_rank())
    state = {"model": model, "optim": optimizer, "random": RandomState(), "step": 0}
    if (folder / "last/shardwise.index.json").exists():
        load(state, checkpoint_id=folder / "last")
        print("resumed after step", state["step"], flush=True)
    while (step := state["step"]) < 12:
        loss = net_loss(model, step, rank) * torch.rand(())
        if dies and (step, rank) == (8, 1) and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        state["step"] += 1
        if step % 3 == 2:
            saving = async_save(state, checkpoint_id=folder / "last")
    saving.result()

if __name__ == "__main__":
    train(pathlib.Path(sys.argv[1]), dies=True)
"""
# Everything here is inside namespaces of the test's own, which vanish with it.
TWO_NETWORKS = """
set -e
mount -t tmpfs none /run
ip link add wire0 type veth peer name wire1
for host in 0 1; do
    ip netns add host$host
    ip link set wire$host netns host$host
    ip -n host$host address add 10.7.0.1$host/24 dev wire$host
    ip -n host$host link set wire$host up
    ip -n host$host link set lo up
done
"""
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def has_namespaces():
    return shutil.which("unshare") and not subprocess.run([*UNSHARE, "sh", "-c", TWO_NETWORKS]).returncode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def agent(host, folder, is_apart, port):
    addresses = ["10.7.0.10", "10.7.0.11"] if is_apart else ["127.0.0.1"] * 2
    apart = ["ip", "netns", "exec", f"host{host}", "unshare", "--pid", "--fork", "--mount-proc"]
    settings = [f"GLOO_SOCKET_IFNAME=wire{host}"]
    if not is_apart:
        apart, settings = [], ["GLOO_SOCKET_IFNAME=lo", "SHARDWISE_TRANSPORT=gloo", "SHARDWISE_CHANNEL=gloo"]
    torchrun = [*python_command(), "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-endpoint={addresses[0]}:{port}", f"--rdzv-conf=is_host={1 - host}", "--rdzv-id=job"]
    return shlex.join(
        [*apart, "env", *settings, *torchrun, f"--local-addr={addresses[host]}", f"{folder}/job.py", folder]
    )


@cpu_only
def test_it_ends_with_the_unbroken_runs_weights(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    is_apart, port = has_namespaces(), free_port()
    first, second = (f"timeout 70 {agent(host, str(tmp_path), is_apart, port)}" for host in range(2))
    script = f"{first} & {second}; wait $!"
    done = subprocess.run(
        [*UNSHARE, "sh", "-c", TWO_NETWORKS + script] if is_apart else ["sh", "-c", script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert "Rank 1 ended while rank 0" in done.stderr and done.stdout.count("resumed after step") == 2

    def unbroken():
        exec(JOB, names := {"__name__": "job"})
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHARDWISE_TRANSPORT", "gloo")
            names["train"](tmp_path / "unbroken", dies=False)

    pool_of(2).run(unbroken)
    states = [{"model": None, "step": None} for _ in range(2)]
    for state, folder in zip(states, ("last", "unbroken/last"), strict=True):
        load(state, checkpoint_id=tmp_path / folder, partial=True)
    assert_close(*states, rtol=0, atol=0)
    assert states[0]["step"] == 12
