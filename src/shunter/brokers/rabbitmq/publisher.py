"""Publishing with pipelined confirms. A message is sent once it is confirmed and was not returned.

The broker gives no reason for a nack or a return. A queue that has lost its node causes them too, so
they count as "full" and "no such queue" only once the queue itself has borne that out.
"""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pika

from shunter.brokers.port import BATCH_BYTES
from shunter.brokers.rabbitmq.codec import Outgoing
from shunter.brokers.rabbitmq.driver import LARGEST_MESSAGE, DriverChannel
from shunter.brokers.rabbitmq.link import FORBIDDEN, Declined, Link, Session
from shunter.errors import BrokerError, ChannelFull, MessageTooLarge, Refused, SendError, UnknownChannel

T = TypeVar("T")

BATCH = 250
BATCHES_IN_FLIGHT = 8
_ELECTION_PAUSE = 0.1
_SIZE_LIMIT = re.compile(r"larger than (?:configured )?max size (\d+)")


class _Nacked(BrokerError):
    def __init__(self, queue: str) -> None:
        super().__init__(
            f'The queue "{queue}" takes no messages just now. Check that most of RabbitMQ\'s nodes are running.',
            outcome_unknown=True,
        )


class _Batch:
    __slots__ = ("done", "errors", "queue", "returned", "unconfirmed")

    def __init__(self, queue: str, messages: dict[int, Outgoing]) -> None:
        self.queue = queue
        self.unconfirmed = messages
        self.errors: dict[int, SendError] = {}
        self.returned: set[object] = set()
        self.done = threading.Lock()  # Used as a signal, being several times cheaper than an Event.
        self.done.acquire()


class _Line:
    """One session in confirm mode, shared by all sending threads."""

    def __init__(self, session: Session, timeout: float) -> None:
        self.session = session
        self.frame_max: int = session.connection.driver.params.frame_max
        self.size_limit = LARGEST_MESSAGE  # The broker tells its own only when a message breaks it.
        self.reached: set[str] = set()  # FIFO queues that have confirmed, and now nack only when full.
        self.retired = False
        self._users = 0
        self._counting = threading.Lock()
        self._batches: set[_Batch] = set()
        self._pending: dict[int, tuple[_Batch, int]] = {}
        self._oldest = self._next = 1
        session.on_end = self._on_end
        session.post(lambda channel: channel.add_on_return_callback(self._on_return))
        session.call(lambda channel, done: channel.confirm_delivery(self._on_confirm, done), timeout)

    def enter(self) -> bool:
        with self._counting:
            self._users += not self.retired
            return not self.retired

    def leave(self, *, retire: bool = False) -> None:
        """The last to leave a retired line closes it."""
        with self._counting:
            self._users -= 1
            self.retired |= retire
            if self.retired and not self._users:
                self.session.post(DriverChannel.leave)

    def submit(self, batch: _Batch, timeout: float) -> None:
        connection = self.session.connection
        if not (connection.unblocked.is_set() or connection.unblocked.wait(timeout)):
            raise self._blocked()
        self._batches.add(batch)
        if failure := self.session.failure or connection.failure:
            raise BrokerError(str(failure)) from failure
        self.session.post(lambda channel: self._publish(channel, batch))

    def outcome(self, batch: _Batch, timeout: float) -> dict[int, SendError]:
        if batch.done.acquire(timeout=timeout):
            return batch.errors
        connection = self.session.connection
        failure = connection.give_up(timeout) if connection.unblocked.is_set() else self._blocked()
        return dict.fromkeys(batch.unconfirmed.copy(), _unknown(failure)) | batch.errors

    def too_large(self, message: Outgoing) -> MessageTooLarge:
        return MessageTooLarge(
            f"The body has {len(message.body):,} bytes, and RabbitMQ takes {self.size_limit:,}. "
            'Raise its "max_message_size", or store the content elsewhere and send a reference.'
        )

    def _blocked(self) -> BrokerError:
        connection = self.session.connection
        return BrokerError(f"{connection.address} takes no messages until an alarm ends: {connection.alarm}.")

    def _publish(self, channel: DriverChannel, batch: _Batch) -> None:
        for index, message in batch.unconfirmed.items():
            channel.basic_publish("", batch.queue, message.body, message, mandatory=True)
            self._pending[self._next] = batch, index
            self._next += 1

    def _on_return(self, _: object, method: Any, properties: pika.BasicProperties, body: bytes) -> None:
        # A return has no sequence number. Blaming every copy of its id may repeat one, and loses none.
        for batch in list(self._batches):
            if batch.queue == method.routing_key:
                batch.returned.add(properties.message_id)

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        refused = isinstance(method, pika.spec.Basic.Nack)
        first = last = method.delivery_tag
        if method.multiple or first == self._oldest:
            first, self._oldest = self._oldest, last + 1
        for number in range(first, last + 1):
            if (entry := self._pending.pop(number, None)) is None:
                continue
            batch, index = entry
            if refused:
                batch.errors[index] = _Nacked(batch.queue)
            elif batch.returned and batch.unconfirmed[index].message_id in batch.returned:
                batch.errors[index] = _missing(batch.queue)
            del batch.unconfirmed[index]
            if not batch.unconfirmed:
                self._batches.discard(batch)
                batch.done.release()

    def _on_end(self, failure: BrokerError) -> None:
        if limit := _SIZE_LIMIT.search(str(failure)):
            self.size_limit = int(limit[1])
        forbidden = isinstance(failure, Declined) and failure.code == FORBIDDEN
        error = failure if forbidden else _unknown(failure)
        for batch in list(self._batches):
            for index, message in batch.unconfirmed.items():
                batch.errors[index] = (
                    self.too_large(message) if len(message.body) > self.size_limit else error
                )
            batch.done.release()


def _unknown(failure: BrokerError) -> BrokerError:
    error = BrokerError(f"{failure} The message may or may not have been stored.", outcome_unknown=True)
    error.__cause__ = failure
    return error


def _missing(queue: str) -> UnknownChannel:
    return UnknownChannel(f'RabbitMQ has no queue "{queue}". Declare its channel with "shunter apply".')


def _full(queue: str) -> ChannelFull:
    return ChannelFull(f'The queue "{queue}" is full. Let its readers catch up, or raise its "max_length".')


class Publisher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._line: _Line | None = None
        self._opening = threading.Lock()

    def publish(
        self,
        queue: str,
        items: Sequence[T],
        encode: Callable[[T, int], Outgoing],
        timeout: float,
        ordered: bool = False,
    ) -> dict[int, SendError]:
        """The error of each item that is not durable. `encode` gets the frame size, and may refuse."""
        errors = self._try(queue, items, encode, timeout, ordered)
        if not errors:
            return errors
        deadline = time.monotonic() + timeout
        had_messages = False
        while doubtful := _doubtful(queue, errors, len(items), ordered):
            try:
                has_messages = self._link.probe(queue) > 0  # Without a leader it counts as empty.
            except BrokerError as error:
                return errors | {index: _explained(queue, errors[index], error) for index in doubtful}
            if had_messages and has_messages:
                return errors | {
                    it: _full(queue) if isinstance(errors[it], _Nacked) else _Nacked(queue) for it in doubtful
                }
            if not has_messages:
                time.sleep(_ELECTION_PAUSE)
            if time.monotonic() > deadline:
                return errors | dict.fromkeys(doubtful, _Nacked(queue))
            had_messages = has_messages
            # On 3.x, a session that first met a queue without its leader goes on nacking for good.
            if (line := self._line) is not None and line.enter():
                line.leave(retire=True)
            patience = max(deadline - time.monotonic(), min(timeout, 1.0))
            failed = self._try(queue, [items[index] for index in doubtful], encode, patience, ordered)
            for index in doubtful:
                del errors[index]
            errors |= {doubtful[index]: error for index, error in failed.items()}
        return errors

    def _try(
        self,
        queue: str,
        items: Sequence[T],
        encode: Callable[[T, int], Outgoing],
        timeout: float,
        ordered: bool,
    ) -> dict[int, SendError]:
        """All go through one session, so none can follow one that a broken connection has lost."""
        errors: dict[int, SendError] = {}
        flying: deque[_Batch] = deque()
        submitted = 0
        deadline = time.monotonic() + timeout

        def land() -> dict[int, SendError]:
            nonlocal deadline
            batch = flying.popleft()
            errors.update(failed := line.outcome(batch, max(deadline - time.monotonic(), 0.001)))
            if not batch.unconfirmed:  # A long send has time for as long as it makes progress.
                deadline = time.monotonic() + timeout
            return failed

        try:
            while not (line := self._open(timeout)).enter():
                pass
        except BrokerError as error:
            return dict.fromkeys(range(len(items)), error)
        # The first goes alone, or it might be nacked in an election and the next one be taken.
        probing = ordered and queue not in line.reached
        try:
            for end, messages in _batches(line, items, encode, errors, 1 if probing else BATCH):
                if len(flying) == BATCHES_IN_FLIGHT:
                    land()
                batch = _Batch(queue, messages)
                line.submit(batch, max(deadline - time.monotonic(), 0))
                flying.append(batch)
                submitted = end
                if probing:
                    for failure in land().values():
                        if not isinstance(failure, MessageTooLarge):
                            return dict.fromkeys(range(submitted, len(items)), failure) | errors
                    line.reached.add(queue)
                    probing = False
        except BrokerError as error:
            errors = dict.fromkeys(range(submitted, len(items)), error) | errors
        finally:
            while flying:
                land()
            line.leave()
        return errors

    def _open(self, timeout: float) -> _Line:
        line = self._line
        if line is not None and line.session.alive and not line.retired:
            return line
        deadline = time.monotonic() + timeout
        if not self._opening.acquire(timeout=timeout):
            raise BrokerError(f"RabbitMQ did not answer within {timeout:.3g} s.")
        try:
            if self._line is None or not self._line.session.alive or self._line.retired:
                session = self._link.open(max(deadline - time.monotonic(), 0.1))
                self._line = _Line(session, max(deadline - time.monotonic(), 0.1))
                if line is not None and line.session.connection is session.connection:
                    self._line.size_limit = line.size_limit
            return self._line
        finally:
            self._opening.release()


def _doubtful(queue: str, errors: dict[int, SendError], total: int, ordered: bool) -> list[int]:
    """The nacked and returned items that may be tried again. It settles the other nacks in `errors`."""
    doubtful = sorted(index for index, error in errors.items() if isinstance(error, _Nacked | UnknownChannel))
    if not (ordered and doubtful):
        return doubtful
    if any(isinstance(error, BrokerError) and not isinstance(error, _Nacked) for error in errors.values()):
        return []
    last_stored = next((index for index in reversed(range(total)) if index not in errors), -1)
    errors |= {it: _full(queue) for it in doubtful if it < last_stored and isinstance(errors[it], _Nacked)}
    return [index for index in doubtful if index > last_stored]


def _explained(queue: str, error: SendError, answer: BrokerError) -> SendError:
    """What a nack or a return meant, given the failure to count its queue."""
    if isinstance(answer, Declined) and answer.no_such_queue:
        return _missing(queue)
    if isinstance(answer, Declined) and answer.code == FORBIDDEN:
        return error
    return BrokerError(
        f'Cannot reach the queue "{queue}". {answer}', outcome_unknown=isinstance(error, _Nacked)
    )


def _batches(
    line: _Line,
    items: Sequence[T],
    encode: Callable[[T, int], Outgoing],
    errors: dict[int, SendError],
    most: int,
) -> Iterator[tuple[int, dict[int, Outgoing]]]:
    """Each batch by index, with where it ends. Refusals go to `errors`. `most` is the size of the first."""
    batch: dict[int, Outgoing] = {}
    size = 0
    for index, item in enumerate(items):
        try:
            message = encode(item, line.frame_max)
            if len(message.body) > line.size_limit:
                raise line.too_large(message)
        except Refused as refusal:
            errors[index] = refusal
            continue
        batch[index] = message
        size += len(message.body) + len(message.encoded)
        if len(batch) == most or size > BATCH_BYTES // 4:
            yield index + 1, batch
            batch, size, most = {}, 0, BATCH
    if batch:
        yield len(items), batch
