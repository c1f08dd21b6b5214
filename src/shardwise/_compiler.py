"""The private or version-dependent PyTorch names that compiling and capturing a step need."""

import atexit
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
INNER_PACKAGES = ("shardwise.", "torch._", "torch.distributed")  # their objects are no state of the user's


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """The module's forward with its hooks."""
    return module._call_impl


def forgiving_compiler() -> AbstractContextManager:
    """Code that fails to compile runs eagerly, and compiled code notices a hook that is added later."""
    return torch._dynamo.config.patch(suppress_errors=True, skip_nnmodule_hook_guards=False)


@contextmanager
def eager_and_on_this_thread() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), torch.autograd.set_multithreading_enabled(False):
        yield


def without_mode(kind: type) -> AbstractContextManager:
    """Leave the innermost function mode for a while, if it is of this kind."""
    is_innermost = isinstance(torch.overrides._get_current_function_mode(), kind)
    return torch.overrides._pop_mode_temporarily() if is_innermost else nullcontext()


def missing_compiler(device: torch.device) -> str | None:
    """Why `torch.compile` cannot make kernels for the device, if it cannot."""
    from torch._inductor import cpp_builder
    from torch.utils._triton import has_triton

    if device.type != "cpu":
        has_c = any(shutil.which(name) for name in (os.environ.get("CC"), "gcc", "clang") if name)
        return None if has_triton() and has_c else "Triton or a C compiler is missing"
    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        return "there is no C++ compiler"
    return None


def global_hook_tables() -> list[dict[int, Any]]:
    modules = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    return [table for module in modules for name, table in vars(module).items() if re.match("_global_.*hooks$", name)]


def run_step_hook_first(optimizer: Any, handle: Any) -> None:
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


def ambient_settings() -> tuple:
    """The global switches that choose kernels."""
    state = torch._C
    return (
        state.is_grad_enabled(),
        state.is_inference_mode_enabled(),
        state.get_default_dtype(),
        state._get_deterministic_algorithms(),
        *(state._get_fp32_precision_getter("cuda", operator) for operator in ("matmul", "conv")),  # type: ignore[attr-defined]
        state._get_cudnn_deterministic(),
        state._get_flash_sdp_enabled(),
        state._get_mem_efficient_sdp_enabled(),
        state._get_cudnn_sdp_enabled(),
    )


def renew_accumulator(parameter: torch.Tensor) -> None:
    """Have the next forward make a new node to accumulate the parameter's gradient.

    A loss that the user kept holds the old one, which would run on its own stream and so break a capture.
    """
    data, other_type = parameter.data, torch.float32 if parameter.dtype == torch.float16 else torch.float16
    parameter.data = data.new_empty(0, dtype=other_type)  # autograd drops the node when the type changes
    parameter.data = data


def forget_failed_capture(device: torch.device, pool: Any) -> None:
    """A capture that fails leaves the allocator and the random generator believing that it is still going on."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)


class _GraphCloser:
    """NCCL waits for ever to end a communicator that a graph still uses, and c10d has no hook for that moment.

    So this stands in c10d's table of groups, with a name that gets it shut down first.
    """

    def __init__(self) -> None:
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        atexit.register(self.shutdown)

    def shutdown(self) -> None:
        for graph in list(self.graphs):
            graph.reset()

    abort = shutdown


def before_groups_end(graph: torch.cuda.CUDAGraph) -> None:
    """Have the graph released before the process groups are."""
    if dist.is_initialized() and "nccl" in dist.get_backend_config():
        names: dict[Any, Any] = distributed_c10d._world.pg_names
        closer = next((key for key in names if isinstance(key, _GraphCloser)), None) or _GraphCloser()
        names[closer] = "~shardwise"
        closer.graphs.add(graph)
