"""The private or version-dependent PyTorch names that shardwise uses (torch 2.11 to 2.16), but for `_compiler`'s."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import _disable_current_modes

# FSDP2 then reads a parameter's `grad_dtype`, and so by default reduces in the shards' type and not in `param_dtype`.
FSDP_FOLLOWS_GRAD_DTYPE = torch.__version__ >= "2.15"

# Tensors

foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
chunk_cat = torch._chunk_cat
flatten_tensors = torch._utils._flatten_dense_tensors  # of one tensor, it may give a view
unflatten_tensors = torch._utils._unflatten_dense_tensors
fused_adamw_ = torch._fused_adamw_
fused_updates = (torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_)  # their positional arguments are all lists

no_torch_function: Any = torch._C._disabled_torch_function_impl
without_dispatch_modes = _disable_current_modes


def cpu_products_keep_float32() -> bool:
    """False after `set_float32_matmul_precision("medium")`, for example, which lets them round to 16 bits."""
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")


def call_plainly(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Without any subclass's `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def tensor_without_memory(subclass: Any, like: Tensor, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(subclass, like.shape, like.stride(), dtype=like.dtype, device=device)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    schema = operator._schema.arguments
    given = {**{argument.name: value for argument, value in zip(schema, args, strict=False)}, **kwargs}
    return [given.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


dense_storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share a storage; 0 for a tensor with none, such as a sparse one."""
    return dense_storage_id(tensor) if torch._C._has_storage(tensor) else 0


def storage_ids(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(dense_storage_id, tensors))
    except NotImplementedError:
        return list(map(storage_id, tensors))


def version_of(tensor: Tensor) -> int:
    return tensor._version


def is_sole_user_of_storage(tensor: Tensor) -> bool:
    """Whether `tensor` is contiguous, fills its storage and shares it with no other tensor."""
    return storage_user_count(tensor) == 1 and fills_storage(tensor)


def storage_user_count(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1  # less the Python object just made


def move_into(tensor: Tensor, home: Tensor) -> None:
    """Make `tensor` use the memory of `home`, which is spent. Its aliases follow where PyTorch allows it."""
    storage, target = tensor.untyped_storage(), home.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_") and fills_storage(tensor):
        storage._swap_data_ptr_(target)
    else:
        with torch.no_grad():
            tensor.set_(target, 0, home.shape, home.stride())


def fills_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


# Modules

never_compile = torch._disable_dynamo  # unlike torch.compiler.disable, imports the compiler only when first called


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
BatchNorm, Convolution = nn.modules.batchnorm._BatchNorm, nn.modules.conv._ConvNd


def is_data_parallel_wrapper(module: object) -> bool:
    return any(base.__name__ == "DistributedDataParallel" for base in type(module).__mro__)


def is_distributed_by_pytorch(module: nn.Module) -> bool:
    is_composed = any(key.startswith("__composable_api") for key in vars(module))
    return (
        is_composed or is_data_parallel_wrapper(module) or type(module).__module__.startswith("torch.distributed.fsdp")
    )


def keeps_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


def pass_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True  # type: ignore[attr-defined]


# Autograd

FIRST_TO_RUN = 2**62  # a node number above any that autograd counts to
current_backward_id = torch._C._current_graph_task_id  # -1 outside a backward
next_node_number = torch._C._autograd._get_sequence_nr
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
backward_will_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
backward_accumulates_everywhere = torch.autograd._is_checkpoint_valid  # false in `grad()` and `backward(inputs=)`


def function_of(node: Any) -> type:
    """The `autograd.Function` that made the node, or else the node's own class."""
    return getattr(node, "_forward_cls", type(node))


def node_number(node: Any) -> int:
    return node._sequence_nr()


def current_node_number() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def run_as_soon_as_ready(node: Any) -> None:
    """Autograd picks the ready node with the highest number."""
    node._set_sequence_nr(FIRST_TO_RUN)


def runs_as_soon_as_ready(node: Any) -> bool:
    """True of those that accumulate gradients too."""
    return node._sequence_nr() >= FIRST_TO_RUN


@functools.cache
def before_each_backward(callback: Callable[[list[Any]], bool]) -> None:
    """`callback` gets the nodes that a `backward` or `grad` starts from. Autograd has no hook for that moment.

    If it gives true, a backward that makes nodes runs on the calling thread. A GPU's own would reuse their numbers.
    """
    run = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def run_backward(outputs: Any, gradients: Any, keeps: bool, creates_graph: bool, *args: Any, **kwargs: Any) -> Any:
        needs_numbers = callback([output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs])
        with torch.autograd.set_multithreading_enabled(False) if needs_numbers and creates_graph else nullcontext():
            return run(outputs, gradients, keeps, creates_graph, *args, **kwargs)

    torch.autograd._engine_run_backward = run_backward  # type: ignore[assignment]


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
post_accumulate_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")


# DTensor

Spec = DTensorSpec
StridedShard = _StridedShard
torch.serialization.add_safe_globals([StridedShard])  # torch 2.11 allows every other placement in `torch.load`


def make_spec(mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype) -> Spec:
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensorSpec(mesh, _interned(*placements), tensor_meta=TensorMeta(torch.Size(shape), stride, dtype))


@functools.lru_cache(maxsize=256, typed=True)
def _interned(*placements: Placement) -> tuple[Placement, ...]:
    """So that equal placements are mostly the same objects, which are far quicker to compare."""
    return placements


def spec_with_strides(mesh: DeviceMesh, placements: Sequence[Placement], like: Tensor) -> Spec:
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(like.shape, like.stride(), like.dtype))


def replace_local(tensor: DTensor, local: Tensor, spec: Spec) -> None:
    tensor._local_tensor, tensor._spec = local, spec


def wrap(local: Tensor, spec: Spec) -> DTensor:
    """A DTensor around `local`, ten times quicker than `DTensor.from_local`."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)  # its __init__ does nothing, slowly


def wrap_as_parameter(local: Tensor, spec: Spec, requires_grad: bool) -> Any:
    parameter = wrap(local, spec).requires_grad_(requires_grad)
    pass_as_parameter(parameter)
    return parameter


def spec_of(tensor: DTensor) -> Spec:
    return tensor._spec


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part, outside autograd. A plain tensor is its own part."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


LOCAL_ATTRIBUTE = "_local_tensor"
local_of_dtensor: Callable[[Tensor], Tensor] = attrgetter(LOCAL_ATTRIBUTE)  # for `map`, with no Python frame
spec_of_dtensor: Callable[[Tensor], Spec] = attrgetter("_spec")
mesh_of_dtensor: Callable[[Tensor], DeviceMesh] = attrgetter("_spec.mesh")
layout_of_dtensor: Callable[[Tensor], tuple] = attrgetter("_spec.mesh", "_spec.placements")


def locals_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    try:
        return list(map(local_of_dtensor, tensors))
    except AttributeError:  # some are plain
        return list(map(local_of, tensors))


def dtensor_handlers() -> dict[Any, Any]:
    """The table that DTensor consults before its own rules for an operator."""
    return DTensor._op_dispatcher._custom_op_handlers


def join_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    return meshes[0] if len(meshes) == 1 else DeviceMesh._concatenate(list(meshes))


def flatten_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh if mesh.ndim == 1 else mesh._flatten()


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from, or itself."""
    return mesh._get_root_mesh()


def current_mesh() -> DeviceMesh | None:
    return _mesh_resources.mesh_stack[-1] if _mesh_resources.mesh_stack else None


def is_tensor_parallel_style(style: object) -> bool:
    """Whether it is one of PyTorch's own styles, and not a user's subclass of one."""
    return type(style).__module__.startswith("torch.distributed.tensor.parallel.")


# Process groups

default_store = distributed_c10d._get_default_store


def own_store() -> dist.Store:
    """The job's store, for another thread. Over TCP it has its own connection, since one serves a call at a time."""
    store: Any = default_store()
    return store.clone() if isinstance(innermost_store(store), dist.TCPStore) else store


def innermost_store(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def backend_name(group: ProcessGroup, device: torch.device) -> str:
    """Such as "gloo", also when the group has a backend per device ("cpu:gloo,cuda:nccl")."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return backends.get(device.type, "none")


def group_timeout(group: ProcessGroup, device: torch.device) -> timedelta:
    if backend_name(group, device) in ("gloo", "nccl"):
        return group._get_backend(device).options._timeout
    return dist.constants.default_pg_timeout


def all_gather_many(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    start = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return start(outputs, inputs, distributed_c10d.AllgatherOptions())


def reduce_scatter_many(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    start = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return start(outputs, inputs, distributed_c10d.ReduceScatterOptions())
