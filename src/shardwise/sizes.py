"""Amounts of memory, as people write them."""

import re

_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])(?:i?b)?", re.IGNORECASE)
GIB = 1 << 30


def parse_bytes(size: int | str) -> int:
    """A count of bytes, or text such as "80GB". As GPU makers count, a GB is a GiB."""
    match = _PATTERN.fullmatch(size.strip()) if isinstance(size, str) else None
    count = int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2].lower()))) if match else size
    if type(count) is not int or count < 1024:  # a smaller number was meant in another unit
        raise ValueError(f"{size!r} is not an amount of memory. Write it with a unit, such as '80GB' or '512MB'.")
    return count


def shown_bytes(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def usable_gpu_memory(free: int) -> int:
    """What tensors can fill. The rest is lost between the allocator's blocks, or taken by libraries as they load."""
    return max(free - max(free // 25, GIB // 2), 0)
