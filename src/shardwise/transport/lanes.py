"""Where a collective, and the copies before and after it, run."""

from collections.abc import Callable

import torch

type Start[Result] = Callable[[], Callable[[], Result]]  # begins the work, and returns what finishes it


class Lane:
    """The collective runs in the backend's own thread or stream, and the copies in the caller's."""

    def run[Result](self, start: Start[Result]) -> Callable[[], Result]:
        """Returns what to call, once, when the result is needed."""
        return start()

    def queue(self, work: Callable[[], object]) -> Callable[[], None]:
        """As `run`, for work that has no second half."""

        def start() -> Callable[[], None]:
            work()
            return lambda: None

        return self.run(start)


class SideStream(Lane):
    """All of it is queued at once on a GPU stream of its own, beside the arithmetic.

    The allocator needs no `record_stream`. Each run first waits for the calling stream, so it may reuse memory that
    stream has read. And what a run reads stays alive, in `start`, until the calling stream has waited for the run.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream, self._index = torch.Stream(device, priority=-1), device.index

    def run[Result](self, start: Start[Result]) -> Callable[[], Result]:
        caller = torch.accelerator.current_stream(self._index)
        self._stream.wait_stream(caller)
        torch.accelerator.set_stream(self._stream)
        try:
            result = start()()
        finally:
            torch.accelerator.set_stream(caller)
        done = self._stream.record_event()

        def finish(_keeps_alive: object = start) -> Result:
            torch.accelerator.current_stream(self._index).wait_event(done)
            return result

        return finish
