"""The learning rate at each step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    shape: str
    peak: float
    warmup: int
    steps: int

    def rate(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last is wasted on a rate of 0."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        done = (step - self.warmup - 1) / (self.steps - self.warmup)
        return self.peak * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.shape]
