"""This host's devices, memory and settings."""

import os
import shutil
import tempfile
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist

from shardwise import _compiler
from shardwise.doctor.findings import Finding, Level, described
from shardwise.mesh import default_device_type
from shardwise.settings import Settings

GIB = 2**30
LEAST_FREE_BYTES = GIB  # in /dev/shm and for temporary files; containers often have 64 MiB


def check_machine() -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    yield Finding(
        Level.OK, "CPU", f"{cores} threads; {memory.available / GIB:.1f} of {memory.total / GIB:.1f} GiB free"
    )
    try:
        yield from _check_gpus()
    except RuntimeError as error:
        yield Finding(Level.PROBLEM, "GPU", described(error), "Check the driver with nvidia-smi.")
    yield from _check_folder(tempfile.gettempdir(), "finetune keeps its tokens there", "Set TMPDIR to a larger disk.")
    if torch.cuda.device_count() > 1:
        fix = "Enlarge it, as with docker run --shm-size=8g."
        yield from _check_folder("/dev/shm", "NCCL can need it between GPUs", fix)
    if missing := _compiler.missing_compiler(torch.device(default_device_type())):
        yield Finding(
            Level.NOTE, "compiler", f"{missing}, so blocks run uncompiled", "Install g++ and, for GPUs, triton."
        )
    else:
        yield Finding(Level.OK, "compiler", "found")
    try:
        Settings.from_environment()
    except ValueError as error:
        yield Finding(Level.PROBLEM, "settings", str(error))


def _check_gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        yield _why_no_gpu()
        return
    if not dist.is_nccl_available():
        yield Finding(Level.PROBLEM, "NCCL", "this torch has none", "Install a CUDA build of torch for Linux.")
    built = [
        int(digits)
        for name in torch.cuda.get_arch_list()
        if (digits := name.partition("_")[2][:3].rstrip("af")).isdigit()
    ]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        text = f"{gpu.name}, {gpu.total_memory / GIB:.1f} GiB, CUDA {torch.version.cuda}"
        if torch.version.cuda and gpu.major * 10 + gpu.minor < min(built, default=0):
            fix = "Install a build of torch for an older CUDA."
            yield Finding(Level.PROBLEM, f"GPU {index}", f"{text}; this torch has no kernels for it", fix)
        else:
            yield Finding(Level.OK, f"GPU {index}", text + "; no bf16, so finetune uses fp32" * (gpu.major < 8))


def _why_no_gpu() -> Finding:
    if not shutil.which("nvidia-smi"):
        return Finding(Level.OK, "GPU", "none, so ranks run on the CPU")
    if torch.version.cuda is None:
        text, fix = "this torch is built for the CPU alone", "Install a CUDA build of torch."
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        text, fix = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}", "Unset it, or name a GPU in it."
    else:
        text, fix = (
            "torch finds no GPU",
            f"Check that nvidia-smi lists one, and a CUDA of {torch.version.cuda} or later.",
        )
    return Finding(Level.NOTE, "GPU", f"NVIDIA's driver is installed, but {text}", fix)


def _check_folder(path: str, use: str, fix: str) -> Iterator[Finding]:
    free = shutil.disk_usage(path).free if os.path.isdir(path) else 0
    text = f"{free / GIB:.2f} GiB free in {path}"
    if free < LEAST_FREE_BYTES:
        yield Finding(Level.NOTE, "space", f"only {text}, and {use}", fix)
    else:
        yield Finding(Level.OK, "space", text)
