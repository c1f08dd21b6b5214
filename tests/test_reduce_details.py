"""What the transports must not leave to PyTorch's defaults."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import COLLECTIVE_MODES, DEVICE, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

from shardwise import MixedPrecisionPolicy, fully_shard


@on_ranks(2)
def test_a_small_scale_is_not_rounded_to_the_weights_type(rank):
    model = fully_shard(nn.Linear(4, 4).half(), mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    model.set_gradient_divide_factor(2.0**26)
    model(torch.full((1, 4), 1024.0 * (1 + 2 * rank), device=DEVICE).half()).sum().backward()
    assert (model.weight.grad.full_tensor() == 2.0**-14).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_ranks(3)
def test_a_mean_is_not_rounded_to_the_type_that_is_summed_or_multiplied(rank, dtype):
    model = fully_shard(nn.Linear(4096, 3, bias=False), mp_policy=MixedPrecisionPolicy(torch.bfloat16, dtype))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        model(torch.full((1, 4096), 2.0**rank, device=DEVICE)).sum().backward()
    finally:
        torch.set_float32_matmul_precision(before)
    assert_close(model.weight.grad.full_tensor(), torch.full((3, 4096), 7 / 3, device=DEVICE))


@on_ranks(2)
def test_a_float16_mean_is_finite_where_the_sum_would_not_be(rank):
    model = fully_shard(nn.Linear(4, 4, bias=False), mp_policy=MixedPrecisionPolicy(torch.float16, torch.float16))
    model(torch.full((1, 4), 2.0**15 + 2.0**14 * rank, device=DEVICE)).sum().backward()
    assert (model.weight.grad.full_tensor() == 2.0**15 + 2.0**13).all()


@on_ranks(4, modes=COLLECTIVE_MODES[:1])
def test_nearby_groups_have_their_meshs_timeout(rank):
    mesh = DeviceMesh.from_group(dist.new_group(timeout=timedelta(seconds=777)), DEVICE)
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        fully_shard(nn.Linear(4, 4), mesh=mesh, reshard_after_forward=2)(torch.ones(1, 4, device=DEVICE))
    assert timedelta(seconds=777) in new_group.call_args.args
