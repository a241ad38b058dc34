"""Polling: take a batch under a lease, and settle it when the caller is done."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from time import monotonic

from shunter.brokers.port import BATCH_BYTES
from shunter.brokers.registry import Brokers
from shunter.dispatch.handler import MAX_AHEAD
from shunter.dispatch.retry import after_exception
from shunter.errors import BrokerError, Reject, Retry, UsageError
from shunter.message import Delivery, Message
from shunter.outcomes import ACK, RELEASE, Outcome, Settlement, add
from shunter.parcels import Duration
from shunter.runtime.batch import Batch, Reads
from shunter.runtime.bell import Bell
from shunter.runtime.forward import Forwarder
from shunter.runtime.pauses import paused
from shunter.runtime.screen import screen
from shunter.runtime.trials import TRIED_AFTER, Judge, Trial, Verdict, death_of

log = logging.getLogger("shunter")

Some = Iterable[Message] | Message | None


class Received(Batch):
    """Leased messages. Each call settles those given, or all that are left, and returns any whose lease was lost."""

    def __init__(self, brokers: Brokers, channel: str) -> None:
        super().__init__(Reads())
        self.channel = brokers.sendable(channel)
        self._brokers = brokers
        self._bell = Bell()
        self._consumer = brokers.of(self.channel).consume(self.channel, self._bell.ring)
        self._held: dict[int, Delivery] = {}
        self._taken: dict[int, Delivery] = {}  # Settled ones too.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._complete = False  # Nothing more may join the batch.
        self._trial: Trial | None = None

    def fill(self, most: int, wait: float) -> None:
        """Take what is ready, waiting up to `wait` for the first message."""
        if type(most) is not int or most < 1:
            raise UsageError(f"max must be a whole number of at least 1, not {most!r}.")
        try:
            self._fill(most, monotonic() + wait)
        except BaseException:
            with suppress(BrokerError):
                self.release()
            self.close()
            raise

    def _fill(self, most: int, deadline: float) -> None:
        size, self._reads.single = 0, most == 1
        while len(self) < most and size < 4 * BATCH_BYTES and not (self._complete or self._closed.is_set()):
            with self._lock:
                stopped = self._closed.is_set() or self.channel.name in paused(self._brokers)
                batch = [] if stopped else self._consumer.receive(min(most - len(self), MAX_AHEAD))
                size += sum(len(delivery.body) for delivery in self._admit(batch))
            if batch:
                continue
            if not stopped and self._consumer.fetching() and not (self and monotonic() > deadline + 0.25):
                self._bell.wait(0.025)
            elif self or monotonic() >= deadline:
                break
            else:
                self._bell.wait(min(deadline - monotonic(), 0.5))
        with self._lock:
            if not self._closed.is_set():
                self._consumer.rest()

    def keep_alive(self) -> None:
        """Renew the leases until `close`."""

        def renew() -> None:
            while not self._closed.wait(self.channel.lease / 4):
                try:
                    self.extend_leases()
                except BrokerError as error:
                    log.warning('leases in "%s" could not be renewed: %s', self.channel.name, error)

        threading.Thread(target=renew, name="shunter-leases", daemon=True).start()

    def extend_leases(self) -> None:
        if held := list(self._held.values()):
            self._consumer.extend(held)

    def ack(self, messages: Some = None) -> list[Delivery]:
        return self._settle(messages, ACK)

    def release(self, messages: Some = None) -> list[Delivery]:
        """Give them back at once, with no attempt spent."""
        return self._settle(messages, RELEASE)

    def reject(self, messages: Some = None, why: str = "rejected") -> list[Delivery]:
        return self.fail(messages, Reject(why))

    def retry(self, messages: Some = None, after: Duration | None = None) -> list[Delivery]:
        return self.fail(messages, Retry(after))

    def fail(self, messages: Some, error: BaseException) -> list[Delivery]:
        """Settle them as if a handler had raised `error`."""
        return self._settle(messages, error)

    def finish(self, error: BaseException | None) -> None:
        """Settle what is left as the end of a `with` block demands, and close."""
        self._closed.set()  # A cancelled caller may have left `fill` running on another thread.
        try:
            if error is None:
                lost = self.release(self._unhandled()) + self.ack()
            else:
                lost = self.fail(None, error) if isinstance(error, Exception) else self.release()
            if lost:
                log.warning(
                    '%d messages of "%s" lost their lease, and may come again', len(lost), self.channel.name
                )
        finally:
            self.close()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._bell.ring()
            if self._trial:
                self._trial.abandon()
            self._consumer.close()

    def _unhandled(self) -> list[Delivery]:
        doubted = self._reads.unhandled(list(self._taken.values()))
        found = [delivery for key, delivery in self._held.items() if key in doubted]
        if found and len(found) == len(self._taken):
            log.warning(
                'the whole batch from "%s" goes back, because no loop got past its first message. '
                "If that one was handled, call messages.ack(message) before leaving the loop",
                self.channel.name,
            )
        return found

    def _admit(self, batch: list[Delivery]) -> list[Delivery]:
        certain: Settlement = {}
        try:
            batch = screen(self._brokers, self.channel, batch, certain)
            if suspects := [each for each in batch if each.lost >= TRIED_AFTER]:
                batch = self._single_out(suspects[0], batch, certain)
        except BrokerError:
            self._consumer.settle({RELEASE: batch})
            raise
        self._held.update(zip(map(id, batch), batch, strict=True))
        self._taken.update(zip(map(id, batch), batch, strict=True))
        self.extend(batch)
        if certain:
            forwarder = Forwarder(self.channel, self._brokers)
            forwarder.carry(certain)
            forwarder.close()
            self._consumer.settle(certain)
        return batch

    def _single_out(self, suspect: Delivery, batch: list[Delivery], certain: Settlement) -> list[Delivery]:
        """A message that may be killing its receivers is a batch by itself, and is tried on record."""
        broker, others = self._brokers.of(self.channel), [each for each in batch if each is not suspect]
        if self:
            self._complete = True
            add(certain, RELEASE, batch)
            return []
        if Judge().await_verdict(broker, self.channel, suspect) is Verdict.GUILTY:
            add(certain, death_of(suspect), [suspect])
            add(certain, RELEASE, others)
            return []
        self._trial, self._complete = Trial(broker, self.channel, suspect, math.inf), True
        add(certain, RELEASE, others)
        return [suspect]

    def _keys_of(self, messages: Some) -> Iterable[int]:
        """What is passed over in silence would be acknowledged at the end of the block."""
        if messages is None:
            return self._held
        if isinstance(messages, Batch):
            messages = list.copy(messages)  # Naming them here is no loop of the program's.
        keys = dict.fromkeys(map(id, [messages] if isinstance(messages, (Message, str)) else messages))
        if not keys.keys() <= self._taken.keys():
            raise UsageError(
                "The first argument must be messages of this batch. "
                "To settle all that are left, leave it out and write why= or after=."
            )
        return keys

    def _settle(self, messages: Some, verdict: Outcome | BaseException) -> list[Delivery]:
        with self._lock:
            keys = self._keys_of(messages)
            chosen = [self._held[key] for key in keys if key in self._held]
            settlement: Settlement = {}
            if isinstance(verdict, BaseException):
                judge = partial(after_exception, self.channel, error=verdict)
                for delivery in chosen:
                    add(settlement, judge(delivery), [delivery])
            else:
                add(settlement, verdict, chosen)
            if self._trial and chosen:
                self._trial.end(wait=2.0)
            lost = self._consumer.settle(settlement) if settlement else []
            for delivery in chosen:
                del self._held[id(delivery)]
            if verdict is not ACK:
                self._reads.declined.update(map(id, chosen))
            return lost
