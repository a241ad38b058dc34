"""Stop taking a channel's messages while what its handler needs is down, and probe with one at a time.

The brake goes on for one of two reasons, and a success releases it:

- A handler reports an outage. Any other failure then releases it too, as the handler got through.
- With a `threshold`, so many different messages fail in a row. No attempts are spent while it is on.

A message that failed before a success and fails again after it is bad in itself. It never applies
the brake again, unless its handler raises `Unavailable`.
"""

from __future__ import annotations

import logging
from collections.abc import Container
from itertools import islice

from shunter.message import Delivery
from shunter.outcomes import Ack, Dead, Forward, Outage, Outcome, Requeue, Settlement, add

log = logging.getLogger("shunter")

_FIRST_GAP = 0.05
_GAP_GROWTH = 1.04
_LONGEST_GAP = 5.0
_LONGEST_GAP_IN_OUTAGE = 60.0
# Probing in turn shows up each bad message of a run. After so many, probes leap, to get past a long run.
_PROBES_IN_TURN = 100
_LEAP = 250
_PROBES_TO_BE_SURE = 5
_SECONDS_TO_BE_SURE = 1.0
_GRACE_FOR_RETURN = 5.0
_QUIET_SECONDS = 10.0  # A brake that goes on and off all the time is logged no more often.
_REMEMBERED = 10_000
_SHORTEST_HOLD = 0.25
_LONGEST_HOLD = 60.0
_TO_THE_BACK = Requeue(0.01, lost=0)


class Brake:
    def __init__(self, channel: str, threshold: int | None) -> None:
        self.on = False
        self.outage: str | None = None  # The cause of the outage that it is on for, unless that is a streak.
        self.next_probe = 0.0
        self._channel = channel
        self._threshold = threshold
        self._streak: dict[str, None] = {}
        self._unavailable: dict[str, None] = {}  # Those that met an outage since the last success.
        self._bad: dict[str, None] = {}
        self._probe: Delivery | None = None
        self._probes = 0
        self._on_at = 0.0
        self._held_until = 0.0  # As `Unavailable(after=...)` asks.
        self._all_back_at = 0.0  # When the last message that met the outage is due again.
        self._logged_at: float | None = None
        self._quiet_until = 0.0
        # Deaths wait, under their lease, until it is clear whether their streak is an outage.
        self._undecided: list[tuple[Outcome, Delivery]] = []
        self._failed_at = 0.0

    def is_reported(self, now: float) -> bool:
        """One timeout among many successes applies the brake for a moment, which is no news."""
        return self.on and (self.outage is None or now - self._on_at > _SECONDS_TO_BE_SURE)

    def is_sure_of_outage(self, now: float) -> bool:
        """Whether a run that ends when it is idle should stop probing."""
        probed = self._probes >= _PROBES_TO_BE_SURE or self.next_probe - now > _SECONDS_TO_BE_SURE
        return self.outage is not None and probed

    def is_probing(self, held: Container[int]) -> bool:
        return self._probe is not None and id(self._probe) in held

    def limit(self, room: int, held: Container[int], now: float) -> int:
        """How many messages the pump may take. `held` has the identities of those that it holds."""
        if not self.on:
            return room
        if not room or now < self.next_probe or self.is_probing(held):
            return 0
        return 1 if self._probes < _PROBES_IN_TURN else _LEAP

    def pick(self, batch: list[Delivery], settlement: Settlement) -> list[Delivery]:
        """While the brake is on, the one message to probe with: the newest of those not yet tried."""
        if not self.on or not batch:
            return batch
        tried = self._streak if self.outage is None else self._unavailable
        probe = self._probe = max(batch, key=lambda delivery: (delivery.id not in tried, delivery.timestamp))
        add(settlement, Requeue(_TO_THE_BACK.after), [each for each in batch if each is not probe])
        return [probe]

    def found_nothing(self, now: float) -> None:
        """Other workers have handled what met the outage here, if none of it has come back."""
        if self.outage is not None and now > self._all_back_at + _GRACE_FOR_RETURN:
            self._switch_off("no message is left to probe with")

    def review(self, finished: Settlement, held: int, now: float, *, halting: bool) -> Settlement:
        """The outcomes to settle now. `held` counts these, the undecided and those still running."""
        succeeded = any(isinstance(outcome, (Ack, Forward)) for outcome in finished)
        if self.outage is not None and now >= self._held_until:
            if succeeded:
                self._switch_off("a probe succeeded")
            elif any(map(_got_through, finished)):
                self._switch_off("a probe got through")
        if succeeded and self._unavailable:
            self._remember_as_bad(self._unavailable)
        reviewed = self._review_failures(finished, held, now, succeeded, halting)
        for outcome, deliveries in finished.items():
            if isinstance(outcome, Outage):
                self._meet(outcome, deliveries, now, succeeded)
        return reviewed

    def _meet(self, outage: Outage, deliveries: list[Delivery], now: float, succeeded: bool) -> None:
        if any(each is self._probe for each in deliveries):
            self._space_probes(now)
        self._all_back_at = max(self._all_back_at, now + outage.after)
        ids = [each.id for each in deliveries if outage.declared or each.id not in self._bad]
        self._unavailable.update(dict.fromkeys(ids[: max(0, _REMEMBERED - len(self._unavailable))]))
        if ids and not self.on and (outage.declared or not succeeded):
            self.outage = outage.cause
            self._switch_on(now, f"a dependency is unavailable ({outage.cause})")
        if outage.pause:
            self._held_until = self.next_probe = max(self.next_probe, now + outage.pause)

    def _review_failures(
        self, finished: Settlement, held: int, now: float, succeeded: bool, halting: bool
    ) -> Settlement:
        if self._threshold is None:
            return finished
        reviewed: Settlement = {}
        failures = []
        for outcome, deliveries in finished.items():
            if _is_failure(outcome):
                failures += [(outcome, delivery) for delivery in deliveries]
            else:
                reviewed[outcome] = deliveries
        if succeeded:
            if self._in_streak:
                self._switch_off("a probe succeeded")
            elif len(failures) < self._threshold:
                self._streak.update(dict.fromkeys(delivery.id for _, delivery in failures))
            self._decide(reviewed)
            self._remember_as_bad(self._streak)
        for outcome, delivery in failures:
            self._count(outcome, delivery, reviewed, now, self._threshold)
        others = held - len(self._undecided) - sum(map(len, reviewed.values()))
        if self.on or halting or now - self._failed_at > (_LONGEST_HOLD if others else _SHORTEST_HOLD):
            self._decide(reviewed)
        return reviewed

    @property
    def _in_streak(self) -> bool:
        return self.on and self.outage is None

    def _count(
        self, outcome: Outcome, delivery: Delivery, reviewed: Settlement, now: float, threshold: int
    ) -> None:
        if delivery.id in self._bad:
            add(reviewed, outcome, [delivery])
            return
        self._failed_at = now
        if len(self._streak) < _REMEMBERED:
            self._streak[delivery.id] = None
        if not self.on and len(self._streak) >= threshold:
            self._switch_on(now, f"{len(self._streak)} messages failed in a row")
        if self._in_streak:
            self._space_probes(now)
        if self._in_streak or isinstance(outcome, Dead):
            self._undecided.append((outcome, delivery))
        else:
            add(reviewed, outcome, [delivery])

    def _decide(self, reviewed: Settlement) -> None:
        for outcome, delivery in self._undecided:
            add(reviewed, _TO_THE_BACK if self._in_streak else outcome, [delivery])
        self._undecided.clear()

    def _space_probes(self, now: float) -> None:
        self._probes += 1
        longest = _LONGEST_GAP if self.outage is None else _LONGEST_GAP_IN_OUTAGE
        self.next_probe = now + min(_FIRST_GAP * _GAP_GROWTH ** min(self._probes, 1000), longest)

    def _switch_on(self, now: float, why: str) -> None:
        self.on, self._on_at, self.next_probe = True, now, now + _FIRST_GAP
        if now >= self._quiet_until:
            self._logged_at, self._quiet_until = now, now + _QUIET_SECONDS
            log.warning('the brake is on for "%s": %s. Probing, and spending no attempts', self._channel, why)

    def _switch_off(self, why: str) -> None:
        if self._logged_at == self._on_at:
            log.warning('the brake is off for "%s": %s', self._channel, why)
        self.on, self.outage, self._probe, self._probes = False, None, None, 0

    def _remember_as_bad(self, ids: dict[str, None]) -> None:
        self._bad.update(ids)
        ids.clear()
        for forgotten in list(islice(self._bad, max(0, len(self._bad) - _REMEMBERED))):
            del self._bad[forgotten]


def _is_failure(outcome: Outcome) -> bool:
    if isinstance(outcome, Dead):
        return outcome.reason == "failed"
    return isinstance(outcome, Requeue) and outcome.error is not None


def _got_through(outcome: Outcome) -> bool:
    """Whether a handler ran, and ended in something other than a success or an outage."""
    if isinstance(outcome, Requeue):
        return not isinstance(outcome, Outage) and bool(outcome.error or outcome.note)
    return isinstance(outcome, Dead) and outcome.error is not None
