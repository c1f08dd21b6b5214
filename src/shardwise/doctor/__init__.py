"""Checks of a machine, and of the ranks on it, that say what to fix."""

from collections.abc import Iterator

from shardwise.doctor.findings import Finding, Level, described
from shardwise.doctor.versions import check_versions


def examine(ranks: int | None, device: str | None, timeout: float) -> Iterator[Finding]:
    yield from check_versions()
    try:
        from shardwise.doctor.machine import check_machine
        from shardwise.doctor.ranks import check_together
    except Exception as error:  # a broken install may raise anything
        yield Finding(Level.PROBLEM, "import", described(error), "Install torch and shardwise again.")
        return
    yield from check_machine()
    yield from check_together(ranks, device, timeout)
