"""One channel's loop: receive a batch under a lease, screen it, give it to a stage, settle the outcomes.

Invariants:
- A delivery is in `_held`, and so has its lease renewed, from its receipt until its settle has returned.
- Only this pump's thread calls the stage, and the consumer but for `extend`.
- Outcomes that met an outage are settled again before anything else happens.
"""

from __future__ import annotations

import atexit
import logging
import threading
from contextlib import suppress
from time import monotonic

from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.errors import BrokerError, UnknownChannel
from shunter.message import Delivery
from shunter.outcomes import COMMITTED, RELEASE, Dead, Outcome, Requeue, Settlement, add
from shunter.runtime.bell import Bell
from shunter.runtime.brake import Brake
from shunter.runtime.forward import Forwarder
from shunter.runtime.handover import Handover
from shunter.runtime.loops import stop_loops
from shunter.runtime.meter import Meter, result_of
from shunter.runtime.overruns import Overruns
from shunter.runtime.presence import Presence
from shunter.runtime.quarantine import Quarantine
from shunter.runtime.screen import screen
from shunter.runtime.stage import Stage
from shunter.runtime.warnings import Warnings

log = logging.getLogger("shunter")

TIME_TO_GIVE_BACK = 4.0
_TICK = 0.025  # The longest that a finished outcome waits for its settle.
_LONGEST_RECONNECT = 5.0
_TIME_TO_CANCEL = 1.0


class Pump:
    def __init__(
        self,
        channel: Channel,
        stage: Stage,
        brokers: Brokers,
        presence: Presence,
        quarantine: Quarantine,
        warnings: Warnings,
    ) -> None:
        self.channel = channel
        self.stage = stage
        self.broker = brokers.of(channel)
        self.brake = Brake(channel.name, channel.brake)
        self.meter = Meter(brokers.clock)
        self.paused = False
        self.resting = False  # It holds nothing, and will look at the quarantine before it takes more.
        self.idle = False  # It holds nothing, and found nothing to take.
        self.asking_since: float | None = None  # While it is in a call to receive, on the monotonic clock.
        self.error: str | None = None
        self.done = threading.Event()  # It has ended, or only keeps a FIFO message that is still running.
        self._brokers = brokers
        self._quarantine = quarantine
        self._warnings = warnings
        self._bell = Bell()
        self._consumer = self.broker.consume(channel, self._announce)
        self._forwarder = Forwarder(channel, brokers)
        self._handover = Handover(presence, channel)
        self._overruns = Overruns(self._consumer)
        self._held: dict[int, Delivery] = {}
        self._decided: Settlement = {}
        self._unsettled: Settlement = {}
        self._more = True
        self._stop_by: float | None = None
        self._renewed_at = monotonic()

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def runs_user_code(self) -> bool:
        return self.stage.runs_user_code

    def wake(self) -> None:
        self._bell.ring()

    def stop(self, grace: float) -> None:
        self._stop_by = min(monotonic() + grace, self._stop_by or float("inf"))
        self.wake()

    def renew_leases(self) -> None:
        """Called from the keeper's thread, so that no slow settle or forward can delay it."""
        now = monotonic()
        if not self._held or now - self._renewed_at < self.channel.lease / 4:
            return
        self._consumer.extend(list(self._held.values()))
        self._renewed_at = now

    def run(self, safety_net: float) -> None:
        """Even without news of a message, it looks every `safety_net` seconds."""
        try:
            self.stage.start(self._bell.ring)
            self._run_until_stopped(safety_net)
            if self.error is None:
                with suppress(BrokerError):  # What has finished must not go back with the rest.
                    self._settle_finished(halting=True, recalling=True)
        finally:
            self._end()

    def _end(self) -> None:
        try:
            self.stage.close()
            self._quarantine.withdraw(self)
            with self._brokers.kept_open(self.broker):
                if self.channel.fifo and self._held and self._stop_by is not None:
                    self._keep_groups_shut()
                self._give_back_unfinished()
                self._forwarder.close()
                self._consumer.close()
        finally:
            self.resting = True
            self.done.set()

    def _run_until_stopped(self, safety_net: float) -> None:
        pause = 0.0
        while self._stop_by is None or (self._held and monotonic() < self._stop_by):
            try:
                self._step()
            except (BrokerError, UnknownChannel) as error:
                if self.error is None:
                    log.warning(
                        '"%s" waits for its broker, and tries again by itself: %s', self.channel.name, error
                    )
                self.error, self._more, self.idle = str(error), True, False
                add(self._decided, RELEASE, self._quarantine.withdraw(self))
                pause = min(2 * pause + 0.05, _LONGEST_RECONNECT)
                resume_at = monotonic() + pause
                while self._bell.wait(resume_at - monotonic()) and self._stop_by is None:
                    pass
                continue
            # A fetch that is still on its way proves nothing.
            if self.error is not None and (self._held or not self._consumer.fetching()):
                log.warning('"%s" has its broker again', self.channel.name)
                self.error, pause = None, 0.0
            if self._stop_by is None or self._held:
                watchful = self._held or (self._more and not self.paused) or self._consumer.fetching()
                if not self._bell.wait(_TICK if watchful else safety_net) and not self._held:
                    self._more = True

    def _announce(self) -> None:
        self._more = True
        self._bell.ring()

    def _step(self) -> None:
        # Before the look at the quarantine, which reads this after it has asked the pumps to hold back.
        self.resting = False
        halting = self.paused or self._stop_by is not None
        yielding = halting or self._quarantine.holds_back(self)
        self._settle_finished(halting=halting, recalling=yielding)
        if yielding:
            self._rest()
            self.resting = not self._held
            self.idle = self.paused and not self._held
            if suspect := self._quarantine.start_waiting(self, drained=len(self._held) == 1):
                self.stage.accept([suspect])
        elif self._handover.paused_until > monotonic():
            self._rest()
        elif limit := self._limit():
            self._take(limit)

    def _rest(self) -> None:
        self._more = True  # A consumer that rests announces nothing.
        self._consumer.rest()

    def _limit(self) -> int:
        if not self._more:
            self.idle = not (self._held or self._consumer.fetching())
            return 0
        limit = self.brake.limit(self.stage.room(), self._held, now := monotonic())
        if self.brake.on and not limit:
            self.idle = not self._held and self.brake.is_sure_of_outage(now)
        return limit

    def _take(self, limit: int) -> None:
        self._more = self.idle = False
        if not self._held:
            self._renewed_at = monotonic()
        elif monotonic() - self._renewed_at > self.channel.lease / 2:
            self.renew_leases()  # After an outage, we would be handed what we are still running.
        self.asking_since = monotonic()
        try:
            batch = self._consumer.receive(limit)
        finally:
            self.asking_since = None
        if not batch:
            self.idle = not (self._held or self._consumer.fetching())
            if self.idle:
                self.brake.found_nothing(monotonic())
            return
        if len(batch) == limit:  # After a smaller batch, the consumer announces the next.
            self._more = True
        if returned := {each.id for each in batch if each.lost}:
            self._note_lost([each for each in self._held.values() if each.id in returned])
        self._held.update(zip(map(id, batch), batch, strict=True))
        decided: Settlement = {}
        try:
            admitted = self.brake.pick(screen(self._brokers, self.channel, batch, decided), decided)
            if returned:
                admitted = self._screen_returned(admitted, decided)
            if admitted:
                self.stage.accept(admitted)
        except (BrokerError, UnknownChannel):
            self._quarantine.withdraw(self)
            decided = {RELEASE: batch}
            raise
        finally:
            for outcome, deliveries in decided.items():
                add(self._decided, outcome, deliveries)
        if self._decided or returned:
            self.wake()

    def _note_lost(self, deliveries: list[Delivery]) -> None:
        self._overruns.note(deliveries)
        self._quarantine.survived(deliveries)

    def _screen_returned(self, batch: list[Delivery], decided: Settlement) -> list[Delivery]:
        """Those that may run now, of a batch in which some have lost leases."""
        batch = self._overruns.screen(self.channel, batch, decided)
        if not (suspects := [each for each in batch if self._quarantine.is_suspect(each)]):
            return batch
        self.meter.suspect(suspects)
        kept_out = set(map(id, suspects)) - set(map(id, self._quarantine.admit(self, suspects, decided)))
        return [each for each in batch if id(each) not in kept_out]

    def _settle_finished(self, *, halting: bool, recalling: bool) -> None:
        self._settle()
        settlement = self.stage.finished()
        self.meter.busy_seconds = self.stage.busy_seconds
        self._handover.review(self.stage, settlement)
        settlement = self.brake.review(settlement, self.held, monotonic(), halting=halting)
        if recalling or (self.brake.on and not self.brake.is_probing(self._held)):
            self.stage.recall(settlement)
        if halting:
            add(settlement, RELEASE, self._quarantine.withdraw(self))
        self._carry_out(settlement)

    def _carry_out(self, settlement: Settlement) -> None:
        decided, self._decided = self._decided, {}
        for outcome, deliveries in decided.items():
            add(settlement, outcome, deliveries)
        if settlement:
            stop_loops(self.channel.name, settlement)
            self.meter.refused += self._forwarder.carry(settlement)
            if committed := settlement.pop(COMMITTED, None):
                self._forget(COMMITTED, committed)
            self._unsettled = settlement
            self._settle()

    def _settle(self) -> None:
        if not self._unsettled:
            return
        lost = self._consumer.settle(self._unsettled)
        settled, self._unsettled = self._unsettled, {}
        self.meter.refused += len(self._consumer.refused)
        for letter in self._consumer.refused:
            self._warnings.report(letter.channel, Dead(letter.reason, letter.cause, letter.detail), [letter])
        if lost:
            log.warning(
                '%d messages of "%s" lost their lease before they were settled, and are left to their next receiver',
                len(lost),
                self.channel.name,
            )
            gone = set(map(id, lost))
            self._note_lost(lost)
            self._forget(RELEASE, lost)
            settled = {outcome: [d for d in group if id(d) not in gone] for outcome, group in settled.items()}
        for outcome, deliveries in settled.items():
            self._forget(outcome, deliveries)
        if self.channel.fifo:
            self._more = True

    def _forget(self, outcome: Outcome, deliveries: list[Delivery]) -> None:
        held = self._held
        for key in map(id, deliveries):
            del held[key]
        self.meter.count(outcome, deliveries)
        self._quarantine.settled(deliveries, passed=result_of(outcome) != "returned")
        self._warnings.report(self.channel.name, outcome, deliveries)

    def _keep_groups_shut(self) -> None:
        """Keep the leases of FIFO messages whose handlers cannot be stopped, until they or the program end."""
        exiting, ended, since = threading.Event(), threading.current_thread(), monotonic()

        def give_up() -> None:
            exiting.set()
            ended.join(TIME_TO_GIVE_BACK)

        atexit.register(give_up)
        running = True
        while running and not exiting.wait(_TICK):
            running = self.stage.longest_running() is not None
            # The stop may be what made a handler fail, so only a success counts.
            for outcome, deliveries in self.stage.finished().items():
                add(self._decided, outcome if result_of(outcome) == "done" else RELEASE, deliveries)
            with suppress(BrokerError, UnknownChannel):
                self._settle()
                self._carry_out({})
                self.renew_leases()
            if running and not self.done.is_set() and monotonic() - since > _TIME_TO_CANCEL:
                log.warning(
                    'a handler of "%s" is still running, and its group waits for it', self.channel.name
                )
                self.done.set()
        if not exiting.is_set():
            atexit.unregister(give_up)

    def _give_back_unfinished(self) -> None:
        """What outlasted the grace period costs no attempt. A FIFO group waits for this process to end."""
        try:
            self._settle()
            if self._held and self._stop_by is not None:
                log.warning('%d unfinished messages of "%s" go back', self.held, self.channel.name)
                back: Settlement = {}
                for delivery in self._held.values():  # Setting `lost` records that a handler has started.
                    add(back, Requeue(1.0 if self.channel.fifo else 0.0, lost=delivery.lost), [delivery])
                self._consumer.settle(back)
        except BrokerError as error:
            log.warning('messages of "%s" come back when their lease ends: %s', self.channel.name, error)
        self._quarantine.settled(list(self._held.values()), passed=False)
        self._held.clear()
