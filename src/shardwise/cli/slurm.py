"""Making the tasks of one `srun` into the ranks of one job."""

import os
import re
from collections.abc import Mapping

from shardwise.errors import InputError

FIRST_PORT, PORTS = 20000, 10000  # below those that Linux hands out
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as the shell of salloc


def join_slurm_step() -> None:
    """Set the variables that torchrun would. The user's own stay."""
    for name, value in rank_variables(os.environ).items():
        os.environ.setdefault(name, value)


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Nothing for a batch script, a shell, a lone task or a rank of torchrun, each of which starts or has its own."""
    if "RANK" in environment or "SLURM_PTY_PORT" in environment:
        return {}
    try:
        size, step = (int(environment.get(name, 0)) for name in ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"))
        if size < 2 or step >= FIRST_SPECIAL_STEP:
            return {}
        variables = {
            "RANK": environment["SLURM_PROCID"],
            "WORLD_SIZE": size,
            "LOCAL_RANK": environment["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": _counts(environment["SLURM_STEP_TASKS_PER_NODE"])[int(environment["SLURM_NODEID"])],
            "MASTER_ADDR": _first_host(environment["SLURM_STEP_NODELIST"]),
            "MASTER_PORT": FIRST_PORT + (int(environment["SLURM_JOB_ID"]) * 31 + step) % PORTS,
            "OMP_NUM_THREADS": environment.get("SLURM_CPUS_PER_TASK", 1),
        }
    except (LookupError, ValueError) as error:
        raise InputError(f"Slurm's variables cannot be read ({error!r}). Start the ranks with torchrun.") from None
    return {name: str(value) for name, value in variables.items()}


def _counts(text: str) -> list[int]:
    """From such as "8(x2),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(hosts: str) -> str:
    """From such as "rack[2-3]-gpu[07,09-12],other"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]
