"""The ranks that run a step together, and so must all replay or none."""

from shardwise.engine.schedule import schedule_for
from shardwise.engine.tree import tree_of
from shardwise.errors import RankError
from shardwise.step.subjects import Subjects

LABEL = "a compiled step"
_BITS = 31
_ALL = (1 << _BITS) - 1


class Peers:
    def __init__(self, subjects: Subjects) -> None:
        self._groups = subjects.groups
        self._agreements = list(dict.fromkeys(schedule_for(tree_of(unit)).agreement for unit in subjects.units))

    def vote(self, capture: int, is_ready: bool) -> tuple[int, bool]:
        """The number of the capture that all ranks could replay, or else 0; and whether all are ready for a new one."""
        for agreement in self._agreements:
            # The union of a number's bits and of their complements shows whether all ranks sent the same.
            union = agreement.confer(capture | (_ALL ^ capture) << _BITS | (not is_ready) << 2 * _BITS)
            capture, is_ready = 0 if union & (union >> _BITS) & _ALL else capture, not union >> 2 * _BITS
        for group in self._groups:
            votes = group.exchange.share_number(2 * capture + is_ready, LABEL)
            capture, is_ready = capture if len(set(votes)) == 1 else 0, all(vote % 2 for vote in votes)
        return capture, is_ready

    def all_captured(self, has_captured: bool) -> bool:
        for agreement in self._agreements:
            if has_captured:
                try:
                    agreement.confer(0)
                except RankError:
                    has_captured = False
            else:
                agreement.give_up()  # the others may be waiting inside their captures
        for group in self._groups:
            has_captured = all(group.exchange.share_number(has_captured, LABEL))
        return has_captured

    def before_replay(self) -> None:
        for group in self._groups:
            group.streams.align(LABEL)
