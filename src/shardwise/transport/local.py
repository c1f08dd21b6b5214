"""The transport for a group of one."""

from collections.abc import Sequence

from torch import Tensor

from shardwise import _torch
from shardwise.transport.base import Pending, Route, Weights, WeightsSpec
from shardwise.transport.mapped import MappedWeights
from shardwise.transport.packing import Packing, owned
from shardwise.transport.supplied import SuppliedWeights


class LocalTransport:
    """The shard is the weight and the gradient is its own sum."""

    name, rank, size = "local", 0, 1

    def bind(self, shards: Sequence[Tensor], spec: WeightsSpec) -> Weights:
        if spec.supply is not None:
            return SuppliedWeights(shards, spec, spec.supply)
        return MappedWeights([shard.view(-1) for shard in shards], spec)

    def reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        results = [owned(gradient, packing.result_dtype) for gradient in gradients]
        if scale != 1:
            _torch.foreach_mul_(results, scale)
        return lambda: results

    all_reduce = reduce
