"""Reading a queue in order.

The queue has a single active consumer, which holds one message at a time, so a crash touches no
follower. That head is retried in place. It cannot be rewritten without losing its place, so its
attempts are noted in a register beside the queue, for whoever is sent it next.
"""

from __future__ import annotations

import heapq
import time
from contextlib import suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from shunter.brokers.rabbitmq import codec
from shunter.brokers.rabbitmq.consumer import Parked, RabbitConsumer
from shunter.brokers.rabbitmq.feed import Arrival, Feed
from shunter.brokers.rabbitmq.register import Register
from shunter.brokers.rabbitmq.topology import head_queues_of
from shunter.errors import BrokerError
from shunter.message import Delivery
from shunter.outcomes import Requeue, Settlement, requeued

FOLLOWER_WAIT = 2.0


class Note(Struct, frozen=True):
    fingerprint: str = ""
    returns: int = 0  # The broker's count, as far as `lost` accounts for it.
    id: str = ""
    attempt: int = 1
    lost: int = 0
    failures: str = ""
    remaining: tuple[str, ...] = ()
    due: float = 0.0
    awaited: bool = True


class FifoConsumer(RabbitConsumer):
    _head: Arrival
    _noted = False

    @cached_property
    def _registers(self) -> tuple[Register[Note], Register[Note]]:
        return self._topology.registers(*head_queues_of(self.channel), Note)

    def settle(self, settlement: Settlement) -> list[Delivery]:
        with self._turn:
            lost = super().settle(settlement)
            if self._resting:
                self.rest()
            return lost

    def _follow(self, feed: Feed, demand: int, satisfied: bool) -> None:
        if not feed.prefetch:
            feed.subscribe(1)

    def _expects_more(self, feed: Feed) -> bool:
        # A consumer that has never been sent anything is standing by for another.
        return not feed.held and feed.may_have_more() and feed.last_tag > 0

    def _needs_renewal(self, returns: int | None) -> bool:
        return False

    def _accept(self, feed: Feed, arrivals: list[Arrival], now: float) -> list[Delivery]:
        if not arrivals:
            return []
        method, properties, body = self._head = arrivals[0]
        try:
            note = self._find_note(codec.fingerprint(properties, body)) if method.redelivered else None
        except BrokerError:
            feed.session.close()
            raise
        self._noted = note is not None
        batch = super()._accept(feed, arrivals, now)
        if not (batch and note):
            return batch
        head = replace(
            batch[0],
            id=note.id,
            attempt=note.attempt,
            lost=note.lost + max(self._returns() - note.returns, 0),
            failures=note.failures,
            remaining=note.remaining,
        )
        if note.due <= now:
            return [head]
        self._park(feed, head, note.due, note.awaited)
        return []

    def _acknowledge(self, feed: Feed, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        if self._noted and not self._head[1].message_id:
            self._store(Note())  # Or a twin of this message would inherit it.
        super()._acknowledge(feed, deliveries)

    def _requeue(self, feed: Feed, deliveries: list[Delivery], outcome: Requeue) -> None:
        now = time.time()
        head = requeued(deliveries[0], outcome, now)
        self._note(head, now + outcome.after, outcome.awaited, self._returns())
        self._park(feed, head, now + outcome.after, outcome.awaited)

    def _give_back(self, feed: Feed) -> None:
        """Only closing the session returns the head and ends our turn in one step."""
        if feed.held and not self._parked:
            return  # The head is with a handler. `settle` comes back here.
        deadline = time.monotonic() + FOLLOWER_WAIT
        while not feed.arrived and self._expects_more(feed) and time.monotonic() < deadline:
            time.sleep(0.005)  # One that is on its way would be counted, unless we note it.
        now = time.time()
        for head in self._accept(feed, feed.take(1), now):
            heapq.heappush(self._parked, Parked(now, head.token.tag, True, head))
        for parked in self._parked:
            self._note(parked.delivery, parked.due, parked.awaited, self._returns() + 1)
        feed.session.close()
        self._parked = []

    def _returns(self) -> int:
        returns = codec.returns(self._head[0], self._head[1])
        return 1 if returns is None else returns

    def _note(self, head: Delivery, due: float, awaited: bool, returns: int) -> None:
        fingerprint = codec.fingerprint(self._head[1], self._head[2])
        note = Note(
            fingerprint,
            returns,
            head.id,
            head.attempt,
            head.lost,
            head.failures,
            head.remaining,
            due,
            awaited,
        )
        self._store(note)
        self._noted = True

    def _find_note(self, fingerprint: str) -> Note | None:
        register, former = self._registers
        notes = [register.read()]
        with suppress(BrokerError):  # It lives on one node, which may be down.
            notes.append(former.read())
        matching = [note for note in notes if note and note.fingerprint == fingerprint]
        return max(matching, key=lambda note: (note.returns, note.attempt, note.due), default=None)

    def _store(self, note: Note) -> None:
        register, former = self._registers
        stored = register.update(lambda _: note)
        try:
            former.update(lambda _: note)
        except BrokerError:
            if not stored:
                raise
