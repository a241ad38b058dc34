"""Messages that the broker pushes to one session: how many may come, and acknowledging them.

A quorum queue fixes a consumer's prefetch at its start, so another prefetch takes another consumer.
Messages of the earlier ones stay held by the session.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import pika

from shunter.brokers.port import BATCH_BYTES
from shunter.brokers.rabbitmq.driver import DriverChannel
from shunter.brokers.rabbitmq.link import Done, Session

Arrival = tuple[Any, pika.BasicProperties, bytes]

MAX_PREFETCH = 2000
PREFETCH_BYTES = 4 * BATCH_BYTES
MAX_BYTES = 3 * PREFETCH_BYTES
COMMANDS_AT_ONCE = 24  # With 32 unapplied, a session holds back its next ones and loses their order.


class Feed:
    """`on_change` is called on the connection's thread, after each burst of messages."""

    def __init__(self, session: Session, queue: str, max_size: int, on_change: Callable[[], None]) -> None:
        self.session = session
        self.queue = queue
        self.arrived: deque[Arrival] = deque()
        self.held: dict[int, Any] = {}  # Taken and not acknowledged, in order of tag.
        self.prefetch = 0
        self.last_tag = 0
        self.cancelled_by_broker = False
        self._on_change = on_change
        self._announcing = False
        self._acknowledged = False
        self._busy_until = 0.0
        self._consumer: str | None = None
        self._earlier_tags = 0
        self._bytes_in = self._bytes_out = 0  # Each has one writing thread.
        self._max_size = max_size  # What a message is taken to weigh until one has come.
        self._largest = self._peak = 0  # Since the last review.
        self._largest_before = 0
        self._reviewed = time.monotonic()
        session.channel.on_message = self._on_message
        session.post(lambda channel: channel.add_on_cancel_callback(self._on_cancel))

    def take(self, limit: int) -> list[Arrival]:
        taken: list[Arrival] = []
        size = 0
        for _ in range(min(limit, len(self.arrived))):
            taken.append(arrival := self.arrived.popleft())
            size += len(arrival[2])
            if size > BATCH_BYTES:
                break
        self._bytes_out += size
        return taken

    def follow(self, demand: int, satisfied: bool) -> None:
        """Keep the prefetch near `demand`: raise it at once, and lower it after a second of less."""
        now = time.monotonic()
        self._peak = max(self._peak, demand)
        size = max(self._largest, self._largest_before) if self.last_tag else self._max_size
        ceiling = max(1, min(MAX_PREFETCH, PREFETCH_BYTES // max(size, 1)))
        too_many = self.prefetch > 2 * ceiling
        if now - self._reviewed > 1:
            too_many |= self.prefetch > 2 * self._peak
            self._largest_before = self._largest or self._largest_before
            self._reviewed, self._largest, self._peak = now, 0, demand
        stalled = not (satisfied or self.arrived or self.has_room())
        # A new consumer takes milliseconds, which a trickle of messages should not have to wait for.
        tight = self.prefetch <= max(demand // 2, 2 * len(self.held))
        too_few = stalled or (tight and not satisfied and self.prefetch < min(demand, ceiling))
        if not self._acknowledged and stalled:
            # This may be a poll for one batch, and whatever comes beyond it would have to be given back.
            self.subscribe(max(1, min(demand - len(self.held), ceiling)))
        elif too_many or (too_few and self._acknowledged):
            self.subscribe(min(demand + demand // 32 * 8, ceiling))

    def has_room(self) -> bool:
        """Whether the broker may send more before anything is acknowledged."""
        if len(self.held) + len(self.arrived) < self.prefetch:
            return True
        tags = [*self.held, *(method.delivery_tag for method, _, _ in self.arrived.copy())]
        return sum(tag > self._earlier_tags for tag in tags) < self.prefetch

    def may_have_more(self) -> bool:
        """Let what the queue has sent arrive, and tell whether more is ready or it cannot say."""
        ready, consumers = self.session.catch_up(self.queue)
        # A queue that does not count our consumer is between two leaders, and counts nothing.
        return ready > 0 or (self.prefetch > 0 and not consumers)

    def subscribe(self, prefetch: int) -> None:
        def start(channel: DriverChannel, done: Done) -> None:
            self._cancel(channel)
            channel.basic_qos(prefetch_count=prefetch, callback=lambda _: mark())
            self._consumer = channel.subscribe(self.queue, done)
            self.prefetch = prefetch

        def mark() -> None:
            self._earlier_tags = self.last_tag

        self._let_arrive()
        self.session.call(start)

    def unsubscribe(self) -> None:
        """On return, all that the broker has sent is in `arrived`."""
        if self.prefetch:
            self._let_arrive()
            self.session.post(self._cancel)
            self.session.catch_up(self.queue)

    def acknowledge(self, tags: list[int]) -> None:
        if not tags:
            return
        self._acknowledged = True
        for tag in tags:
            del self.held[tag]
        # One acknowledgement covers all below the oldest that is still held. Arrivals are all above it.
        oldest = next(iter(self.held), math.inf)
        singles = [tag for tag in tags if tag > oldest]
        through = max((tag for tag in tags if tag < oldest), default=0) if singles else max(tags)

        def send(channel: DriverChannel) -> None:
            if through:
                channel.basic_ack(through, multiple=True)
            for tag in singles:
                channel.basic_ack(tag)

        self.session.post(send)
        if len(singles) > COMMANDS_AT_ONCE:
            self._busy_until = time.monotonic() + 0.25

    def close(self) -> None:
        # Acknowledgements that the broker is still holding back would end with the session.
        time.sleep(max(self._busy_until - time.monotonic(), 0))
        self.session.close()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        self.session.post(lambda _: self.session.connection.loop.call_later(max(seconds, 0), action))

    def _let_arrive(self) -> None:
        """Messages that a cancellation overtakes are taken back by the broker, and counted."""
        deadline = time.monotonic() + 2
        while self.has_room() and self.session.catch_up(self.queue)[0] and time.monotonic() < deadline:
            time.sleep(0.001)

    def _cancel(self, channel: DriverChannel) -> None:
        if self._consumer is not None:
            channel.basic_cancel(self._consumer, lambda _: None)
        self._consumer, self.prefetch = None, 0

    def _on_message(self, method: Any, properties: pika.BasicProperties, body: bytes) -> None:
        size = len(body)
        self.last_tag = method.delivery_tag
        if size > self._largest:
            self._largest = size
        if self._bytes_in - self._bytes_out > MAX_BYTES:
            # Large messages have followed small ones into a wide prefetch. Returning them counts
            # as one lost lease each, which is better than running out of memory.
            self._cancel(self.session.channel)
            self.session.channel.basic_nack(method.delivery_tag)
            return
        self._bytes_in += size
        self.arrived.append((method, properties, body))
        if not self._announcing:
            self._announcing = True
            self.session.connection.loop.call_later(0, self._announce)

    def _announce(self) -> None:
        self._announcing = False
        self._on_change()

    def _on_cancel(self, _: object) -> None:
        # The queue is gone, or (from 4.3) a delivery timed out. Either way our messages are no longer ours.
        self.cancelled_by_broker = True
        if self.session.channel.is_open:
            self.session.channel.leave()
