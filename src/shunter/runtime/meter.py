"""What one pump has done, for heartbeats and metrics. It outlives its pump, so a reload loses no count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from shunter.dispatch import notes
from shunter.message import Delivery
from shunter.outcomes import Ack, Dead, Forward, Outcome, Requeue, requeued, unknown_outcome

_SUSPECT_SECONDS = 5.0  # A suspect that waits comes by more often than this.
_OVERDUE_SECONDS = 60.0  # Then another worker has probably finished the message.


class PutOff(NamedTuple):
    id: str
    seconds: float
    good_until: float


def result_of(outcome: Outcome) -> str:
    if isinstance(outcome, (Ack, Forward)):
        return "done"
    if isinstance(outcome, Dead):
        return "dead"
    if isinstance(outcome, Requeue):
        return "returned" if outcome.error is None else "failed"
    return unknown_outcome(outcome)


class Meter:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.counts: Counter[str] = Counter()
        self.refused = 0  # Copies that are dead letters of their destination, and no part of `counts`.
        self.busy_seconds = 0.0
        self.progress_at = clock()
        self._clock = clock
        self._suspects: dict[str, float] = {}  # When each was last seen.
        self._put_off: PutOff | None = None

    @property
    def suspects(self) -> int:
        since = monotonic() - _SUSPECT_SECONDS
        return sum([seen > since for seen in list(self._suspects.values())])

    @property
    def put_off(self) -> PutOff | None:
        """The message that handlers have been putting off for longest."""
        return found if (found := self._put_off) and monotonic() < found.good_until else None

    def suspect(self, deliveries: list[Delivery]) -> None:
        """Each counts until it is settled, and for a little longer if it only goes back."""
        self._suspects.update(dict.fromkeys((each.id for each in deliveries), float("inf")))

    def count(self, outcome: Outcome, deliveries: list[Delivery]) -> None:
        result = result_of(outcome)
        self.counts[result] += len(deliveries)
        if result != "returned":
            self.progress_at = self._clock()
        if self._suspects:
            self._follow_suspects(deliveries, result == "returned")
        if isinstance(outcome, Requeue) and outcome.note:
            self._follow_put_off(outcome, deliveries)
        elif (
            result != "returned"
            and (known := self._put_off)
            and any(each.id == known.id for each in deliveries)
        ):
            self._put_off = None

    def _follow_suspects(self, deliveries: list[Delivery], returned: bool) -> None:
        for each in deliveries:
            if self._suspects.pop(each.id, None) and returned:
                self._suspects[each.id] = monotonic()
        if not self.suspects:
            self._suspects.clear()

    def _follow_put_off(self, outcome: Requeue, deliveries: list[Delivery]) -> None:
        for each in deliveries:
            seconds = notes.put_off_for(requeued(each, outcome, self._clock())) if each.failures else 0.0
            if seconds and seconds >= (known.seconds if (known := self.put_off) else 0.0):
                self._put_off = PutOff(each.id, seconds, monotonic() + outcome.after + _OVERDUE_SECONDS)
