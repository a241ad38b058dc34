"""A queue that keeps shared records and not messages, since AMQP has no other place for them.

It has a single active consumer, so whoever is sent its records also holds its lock, and the others
wait their turn. Only a delivery tells us that we hold the lock, so the queue is never left empty.
It is a quorum queue, and outlives a node.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import pika

from shunter.brokers.rabbitmq import codec
from shunter.brokers.rabbitmq.link import FORBIDDEN, TIMEOUT, Declined, Link, Session
from shunter.brokers.rabbitmq.publisher import Publisher
from shunter.errors import BrokerError

# Without a limit, 3.x requeues to the back and 4.x drops a message at its 21st delivery; -1 is 0 on 3.x.
QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


class Record(NamedTuple):
    body: bytes = b""
    headers: dict[str, Any] = {}  # noqa: RUF012  It is never changed.


class Held(NamedTuple):
    body: bytes
    headers: dict[str, Any]
    id: str | bytes | None
    tag: int
    looks: int  # How often it was read before.


def out_of_reach(error: Declined) -> bool:
    """Whether a queue is missing or forbidden, which lasts, as opposed to being on a node that is down."""
    return error.no_such_queue or error.code == FORBIDDEN


class LockedQueue:
    def __init__(self, link: Link, publisher: Publisher, name: str) -> None:
        self.name = name
        self._link = link
        self._publisher = publisher

    def make(self) -> None:
        arguments = QUORUM | {"x-single-active-consumer": True}
        with self._link.borrow() as session:
            session.request("queue_declare", self.name, durable=True, arguments=arguments)

    def count(self) -> int:
        with self._link.borrow() as session:
            return session.count(self.name)[0]

    def probe(self) -> None:
        self._link.probe(self.name)

    def publish(self, records: Sequence[Record], timeout: float = TIMEOUT) -> str:
        """Add records without the lock, and return the id of the last."""
        ids = [uuid.uuid4().hex for _ in records]
        messages = [
            codec.Outgoing(pika.BasicProperties(delivery_mode=2, headers=headers, message_id=id), body)
            for id, (body, headers) in zip(ids, records, strict=True)
        ]
        for error in self._publisher.publish(self.name, messages, lambda it, _: it, timeout).values():
            raise BrokerError(f'Cannot write to the queue "{self.name}". {error}') from error
        return ids[-1]

    @contextmanager
    def lock(self) -> Iterator[Lock]:
        with closing(self._link.open()) as session:
            # A queue that has lost its leader also counts as empty, so this must not be the answer.
            if session.count(self.name) == (0, 0):
                self.publish([Record()])
            yield Lock(self, session)


class Lock:
    """The records of a queue, oldest first. They go back, and the lock ends, when the session closes."""

    def __init__(self, queue: LockedQueue, session: Session) -> None:
        self._queue = queue
        self._session = session
        self._held: list[Held] = []
        self._change = threading.Condition()
        session.channel.on_message = self._on_message
        session.on_end = lambda failure: self._wake()
        session.call(lambda channel, done: channel.subscribe(queue.name, done))
        self._await(lambda: bool(self._held), f'Another client has held the queue "{queue.name}"')
        session.catch_up(queue.name)

    @property
    def records(self) -> list[Held]:
        return list(self._held)

    def append(self, records: Sequence[Record], timeout: float = TIMEOUT) -> str:
        """Add records, and return the id of the last once it has come back.

        That proves that the lock is still ours, and that no earlier record is still on its way here.
        """
        last = self._queue.publish(records, timeout)
        self._await(
            lambda: any(held.id == last for held in self._held),
            f'The queue "{self._queue.name}" has not answered',
        )
        return last

    def drop_through(self, record: Held) -> None:
        """Erase this record and all earlier ones, in one step."""
        self._session.post(lambda channel: channel.basic_ack(record.tag, multiple=True))

    def _await(self, condition: Callable[[], bool], otherwise: str) -> None:
        with self._change:
            if not self._change.wait_for(lambda: condition() or bool(self._session.failure), TIMEOUT):
                raise BrokerError(f"{otherwise} for {TIMEOUT:g} s.")
        if failure := self._session.failure:
            raise BrokerError(f'Cannot read the queue "{self._queue.name}". {failure}') from failure

    def _on_message(self, method: Any, properties: pika.BasicProperties, body: bytes) -> None:
        looks = codec.returns(method, properties) or 0
        self._held.append(
            Held(body, properties.headers or {}, properties.message_id, method.delivery_tag, looks)
        )
        self._wake()

    def _wake(self) -> None:
        with self._change:
            self._change.notify()
