"""`shardwise doctor`: its flags and its report."""

import os
from typing import Any

from shardwise.cli.parsing import command, number
from shardwise.cli.slurm import join_slurm_step

WAIT_SECONDS = 120


def add_to(commands: Any) -> None:
    parser = command(commands, "doctor", "check versions, devices, shared memory and a collective between ranks")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--ranks", type=number(int, 1), metavar="N", help="default: one per GPU, or else 2 on the CPU")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    waiting = f"for the ranks; default: {WAIT_SECONDS}"
    add("--timeout", type=number(float, 0, 1e6), default=WAIT_SECONDS, metavar="SECONDS", help=waiting)


def _run(options: dict[str, Any]) -> int:
    from shardwise.doctor import examine
    from shardwise.doctor.findings import Level

    join_slurm_step()
    rank, problems = os.environ.get("RANK", "0"), 0
    for finding in examine(**options):
        problems += finding.level is Level.PROBLEM
        if rank == "0":
            print(finding, flush=True)
        elif finding.level is not Level.OK:
            print(f"{finding} (rank {rank})", flush=True)
    if rank == "0":
        print(f"{problems} problem{'s' * (problems > 1)} to fix." if problems else "Ready to train.", flush=True)
    if problems and "RANK" in os.environ:
        os._exit(1)  # an orderly exit would wait for a collective that is stuck
    return int(problems > 0)
