"""Find the message that kills its process, while fresh messages and other channels go on.

A crash costs every message in the process its lease. Those that have lost two are suspects, and run in
groups that shrink with each further loss and grow as their members pass. The others are put off, so
that the next crash does not touch them. In the end a suspect is tried by itself, on record (`trials`).
Only its last trial holds other handlers back, for a few seconds, and only a crash in those condemns it.
"""

from __future__ import annotations

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from time import monotonic
from typing import Protocol

from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.message import Delivery
from shunter.outcomes import Outcome, Requeue, Settlement, add
from shunter.runtime.trials import TRIED_AFTER, Judge, Trial, Verdict, death_of

log = logging.getLogger("shunter")

SUSPECT_AFTER = 2
PUT_OFF = Requeue(0.25)

# By lost leases: the size of the first group, and how many must pass for it to grow by one.
_GROUPS = {2: (32, 1), 3: (4, 2)}
_LATER_GROUPS = (1, 8)
_TRIAL_SECONDS = 5.0
_TRIAL_GROWTH = 1.5
_LONGEST_DRAIN = 2.0
_HOLD_BACK = 5.0
_HOLD_BACK_DOUBLES_AFTER = 7  # Lost leases. The message may take longer to kill its process.
_LONGEST_HOLD_BACK = 300.0
_TIME_TO_TAKE_DOWN = 10.0  # A notice, before other handlers go on without that.
_TIME_TO_RETURN = 1.5  # For a suspect that was put off.
_REMEMBERED = 50_000


class Neighbour(Protocol):
    channel: Channel
    resting: bool

    @property
    def runs_user_code(self) -> bool: ...

    def wake(self) -> None: ...


class Quarantine:
    """One for each worker. Each pump calls it from its own thread."""

    def __init__(self, brokers: Brokers, neighbours: Callable[[], list[Neighbour]]) -> None:
        self._brokers = brokers
        self._neighbours = neighbours
        self._lock = threading.Lock()
        self._judge = Judge()
        self._running: dict[int, Delivery] = {}
        self._passed: Counter[int] = Counter()  # By lost leases.
        self._survived: dict[str, None] = {}
        self._trial: Trial | None = None
        self._trial_began: float | None = None  # While its message runs.
        self._waiting: tuple[Neighbour, Delivery] | None = None  # A last trial, while others drain.
        self._last_trial: Trial | None = None
        self._waiting_since = self._holding_back_until = self._judging_until = -math.inf

    def holds_back(self, pump: Neighbour) -> bool:
        """Whether the pump must start nothing, because of a last trial."""
        if self._waiting is None:
            trial = self._last_trial
            return bool(
                trial and trial.is_up and pump.runs_user_code and monotonic() < self._holding_back_until
            )
        return pump.runs_user_code or self.waiting_in(pump) is not None

    def waiting_in(self, pump: Neighbour) -> Delivery | None:
        return waiting[1] if (waiting := self._waiting) and waiting[0] is pump else None

    def survived(self, deliveries: Iterable[Delivery]) -> None:
        """These lost their lease while this process held them and lived, so they met an outage."""
        survived = self._survived
        survived.update(dict.fromkeys(each.id for each in deliveries))
        for forgotten in list(islice(list(survived), max(0, len(survived) - _REMEMBERED))):
            survived.pop(forgotten, None)

    def is_suspect(self, delivery: Delivery) -> bool:
        return delivery.lost >= SUSPECT_AFTER and delivery.id not in self._survived

    def admit(self, pump: Neighbour, suspects: list[Delivery], settlement: Settlement) -> list[Delivery]:
        """Return those that may run now. One may be kept for `start_waiting`, and the rest get an outcome."""
        # Whoever has the lock may be waiting for a broker that has stalled.
        if not self._lock.acquire(timeout=0.1):
            add(settlement, PUT_OFF, suspects)
            return []
        try:
            running = Counter(each.lost for each in list(self._running.values()))
            admitted = []
            for suspect in sorted(suspects, key=lambda each: -each.lost):
                if (outcome := self._consider(pump, suspect, running[suspect.lost])) is not None:
                    add(settlement, outcome, [suspect])
                elif self.waiting_in(pump) is not suspect:
                    self._running[id(suspect)] = suspect
                    running[suspect.lost] += 1
                    admitted.append(suspect)
            return admitted
        finally:
            self._lock.release()

    def start_waiting(self, pump: Neighbour, *, drained: bool) -> Delivery | None:
        """The pump's suspect, if its last trial begins now. Long handlers are not waited for."""
        if (suspect := self.waiting_in(pump)) is None:
            return None
        others = [each for each in self._neighbours() if each is not pump and each.runs_user_code]
        alone = drained and all(each.resting for each in others)
        if not alone and monotonic() - self._waiting_since < _LONGEST_DRAIN:
            return None
        hold = min(_HOLD_BACK * 2 ** max(0, suspect.lost - _HOLD_BACK_DOUBLES_AFTER), _LONGEST_HOLD_BACK)
        with self._lock:
            self._begin_trial(pump.channel, suspect, hold if hold < _LONGEST_HOLD_BACK else math.inf)
            self._running[id(suspect)] = suspect
            self._last_trial, self._holding_back_until = self._trial, monotonic() + hold + _TIME_TO_TAKE_DOWN
            self._waiting = None
        return suspect

    def withdraw(self, pump: Neighbour) -> list[Delivery]:
        """Call off the pump's last trial if it has not begun, and return its suspect."""
        if (suspect := self.waiting_in(pump)) is None:
            return []
        self._waiting = None
        self._wake_all()
        return [suspect]

    def settled(self, deliveries: list[Delivery], *, passed: bool) -> None:
        for delivery in deliveries if self._running else ():
            if self._running.pop(id(delivery), None) is not None:
                self._passed[delivery.lost] += passed
                if (trial := self._trial) and trial.delivery is delivery:
                    trial.end()
                    self._trial_began = None

    def close(self, wait: float) -> None:
        """A stop is no crash."""
        if self._trial:
            self._trial.end(wait=wait)

    def _consider(self, pump: Neighbour, suspect: Delivery, running: int) -> Outcome | None:
        first, passes_per_step = _GROUPS.get(suspect.lost, _LATER_GROUPS)
        size = first + self._passed[suspect.lost] // passes_per_step
        if self._waiting or (suspect.lost >= TRIED_AFTER and self._must_await_trial(suspect)):
            return PUT_OFF
        judging = monotonic() < self._judging_until
        if size > 1:
            return None if running < size and not judging else PUT_OFF
        verdict = self._judge.verdict(self._brokers.of(pump.channel), pump.channel, suspect)
        if verdict is Verdict.GUILTY:
            return death_of(suspect)
        if verdict is Verdict.PENDING:
            # Another crash would start the watch afresh, and in a run of culprits none would ever be found.
            self._judging_until = monotonic() + _TIME_TO_RETURN
        if verdict is Verdict.PENDING or judging:
            return PUT_OFF
        if verdict is Verdict.LAST_TRIAL:
            self._waiting, self._waiting_since = (pump, suspect), monotonic()
            self._wake_all()
        else:
            self._begin_trial(pump.channel, suspect, math.inf)
        return None

    def _must_await_trial(self, suspect: Delivery) -> bool:
        if (began := self._trial_began) is None or self._trial is None:
            return False
        return monotonic() - began < _head_start(min(suspect.lost, self._trial.delivery.lost))

    def _begin_trial(self, channel: Channel, suspect: Delivery, blamed_for: float) -> None:
        if self._trial:
            self._trial.end()  # It has run for long, so a crash from now on is more likely this one's.
        # Beside other such suspects, only a crash soon after the start can be laid to this one.
        if company := [each.lost for each in list(self._running.values()) if each.lost >= TRIED_AFTER]:
            blamed_for = min(blamed_for, _head_start(min(suspect.lost, *company)) * (_TRIAL_GROWTH - 1))
        self._trial = Trial(self._brokers.of(channel), channel, suspect, blamed_for, self._wake_all)
        self._trial_began = monotonic()

    def _wake_all(self) -> None:
        for neighbour in self._neighbours():
            neighbour.wake()


def _head_start(lost: int) -> float:
    """How long one trial runs before the next may join it. It grows, so that a slow crash is found too."""
    return _TRIAL_SECONDS * _TRIAL_GROWTH ** min(lost - TRIED_AFTER, 20)
