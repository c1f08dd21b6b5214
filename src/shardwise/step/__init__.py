"""`compile`: a whole training step, distributed and made as fast as is safe."""

from shardwise.step.adoption import DataParallel
from shardwise.step.compiled import CompiledStep, compile

__all__ = ["CompiledStep", "DataParallel", "compile"]
