"""The errors that shardwise raises."""

from collections.abc import Iterable


class ShardwiseError(RuntimeError):
    """Something that shardwise cannot do. The message names the cause and the fix."""


class RankError(ShardwiseError):
    """Another rank died, failed or stayed away."""


class CheckpointError(ShardwiseError):
    """A checkpoint cannot be saved or loaded. All ranks raise it."""


class InputError(ShardwiseError):
    """A job cannot start from what the user gave it. The message is one line."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0, 1, 3"."""
    listed = sorted(ranks)
    shown = ", ".join(map(str, listed[:16])) + (f" and {len(listed) - 16} more" if len(listed) > 16 else "")
    return f"rank {shown}" if len(listed) == 1 else f"ranks {shown}"
