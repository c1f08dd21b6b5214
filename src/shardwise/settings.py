"""Settings that come from environment variables."""

import os
from dataclasses import dataclass

TRANSPORTS = ("local", "shared_memory", "gloo", "nccl")
CHANNELS = ("shared_memory", "gloo")


@dataclass(frozen=True)
class Settings:
    transport: str | None = None  # None: choose from the mesh
    channel: str | None = None
    pack_below_bytes: int | None = None  # smaller parameters travel together in one buffer

    @classmethod
    def from_environment(cls) -> "Settings":
        threshold = os.environ.get("SHARDWISE_PACK_BELOW_BYTES", "").strip()
        if threshold and not threshold.isdecimal():
            raise ValueError(f"SHARDWISE_PACK_BELOW_BYTES is {threshold!r}; set it to a whole number of bytes.")
        return cls(
            _choice("SHARDWISE_TRANSPORT", TRANSPORTS),
            _choice("SHARDWISE_CHANNEL", CHANNELS),
            int(threshold) if threshold else None,
        )


def _choice(variable: str, choices: tuple[str, ...]) -> str | None:
    value = os.environ.get(variable, "").strip().lower().replace("-", "_")
    if value and value not in choices:
        raise ValueError(f"{variable} is {value!r}; unset it or choose from {', '.join(choices)}.")
    return value or None
