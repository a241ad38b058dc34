"""Blocking, bounded calls on pika's SelectConnection, which belongs to one thread.

A `Link` outlives its connections. A `Connection` and its thread live once, and so does a `Session`,
which is our word for an AMQP channel. No user code runs on these threads, so heartbeats never wait.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, TimeoutError
from contextlib import contextmanager, suppress
from typing import Any

import pika
from pika.adapters.select_connection import IOLoop
from pika.exceptions import AMQPError, ChannelClosedByBroker

from shunter.brokers.rabbitmq.driver import THREAD, DriverChannel, DriverConnection, explain
from shunter.errors import BrokerError

TIMEOUT = 15.0
CLOSE_TIMEOUT = 3.0
PROBE_TIMEOUT = 3.0
FORBIDDEN, NOT_FOUND, PRECONDITION_FAILED = 403, 404, 406

Done = Callable[[Any], None]


class Declined(BrokerError):
    """The broker answered by closing the session."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ answered: {text}")
        self.code = code
        # The same code also comes for a queue whose node is down.
        self.no_such_queue = code == NOT_FOUND and (" no queue " in text or text.endswith("not found"))


class Unanswered(BrokerError):
    """One queue did not answer in time, and the connection may be well."""


class Connection:
    def __init__(self, parameters: pika.URLParameters) -> None:
        self.parameters = parameters
        self.address = f"RabbitMQ at {parameters.host}:{parameters.port}"
        self.failure: BrokerError | None = None
        self.unblocked = threading.Event()
        self.unblocked.set()
        self.alarm = ""
        self.pid = os.getpid()
        self.sessions: set[Session] = set()
        self.loop = IOLoop()
        self.ready = threading.Event()  # Open, or failed.
        self._posting = threading.Lock()
        self._thread = threading.Thread(target=self._run, args=[parameters], name=THREAD, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self.failure is None and self.pid == os.getpid()

    def post(self, action: Callable[[], None]) -> None:
        """Run `action` on the connection's thread, unless that has ended."""
        with self._posting:
            if self.failure is None:
                self.loop.add_callback_threadsafe(action)

    def give_up(self, seconds: float) -> BrokerError:
        """Drop a connection that has gone silent, so that the next call makes a new one."""
        failure = BrokerError(f"{self.address} did not answer within {seconds:.3g} s.")
        self._fail(failure)
        return failure

    def close(self) -> None:
        if self.alive:
            self.post(lambda: self.driver.close() if self.driver.is_open else self.loop.stop())
            self._thread.join(CLOSE_TIMEOUT if self.unblocked.is_set() else 0)
            self._fail(BrokerError(f"The connection to {self.address} was closed."))
            self._thread.join(CLOSE_TIMEOUT)

    def _fail(self, failure: BrokerError) -> None:
        with self._posting:
            if self.failure is None:
                self.failure = failure
                self.loop.add_callback_threadsafe(self.loop.stop)

    def _run(self, parameters: pika.URLParameters) -> None:
        try:
            self.driver = DriverConnection(parameters, self._on_open, self._on_end, self._on_end, self.loop)
            try:
                self.loop.start()
            finally:
                self.driver.abort(self.loop)
        except Exception as error:
            self._on_end(None, error)
        finally:
            self._fail(BrokerError(f"The connection to {self.address} was closed."))
            self.loop.close()
            self.ready.set()
            self.unblocked.set()
            for session in list(self.sessions):
                session.end(None)

    def _on_open(self, driver: Any) -> None:
        driver.add_on_connection_blocked_callback(self._on_blocked)
        driver.add_on_connection_unblocked_callback(lambda *_: self.unblocked.set())
        self.ready.set()

    def _on_blocked(self, _: object, frame: Any) -> None:
        self.alarm = frame.method.reason
        self.unblocked.clear()

    def _on_end(self, _: object, error: BaseException) -> None:
        what = "Lost the connection to" if self.ready.is_set() else "Cannot connect to"
        failure = BrokerError(f"{what} {self.address}: {explain(error)}")
        failure.__cause__ = error
        self._fail(failure)


class Session:
    """`on_end` is called once, on the connection's thread."""

    channel: DriverChannel

    def __init__(self, connection: Connection, timeout: float) -> None:
        self.connection = connection
        self.probing = False  # Whether a late answer ends only this session, and soon.
        self.failure: BrokerError | None = None
        self.on_end: Callable[[BrokerError], None] = lambda failure: None
        self._answers: set[Future[Any]] = set()
        self._closed = threading.Event()
        connection.sessions.add(self)
        self._ask(self._open, timeout)

    @property
    def alive(self) -> bool:
        return self.failure is None and self.connection.alive

    def post(self, action: Callable[[DriverChannel], object]) -> None:
        """Run `action` on the connection's thread, if the session is still open by then."""

        def run() -> None:
            if self.channel.is_open:
                action(self.channel)

        self.connection.post(run)

    def call(self, start: Callable[[DriverChannel, Done], object], timeout: float = TIMEOUT) -> Any:
        """Run `start` on the connection's thread, and wait for what it passes to its second argument."""
        return self._ask(lambda done: start(self.channel, done) if self.channel.is_open else None, timeout)

    def request(self, method: str, *arguments: Any, **options: Any) -> Any:
        """The broker's reply to one of pika's channel methods."""
        return self.call(lambda it, done: getattr(it, method)(*arguments, callback=done, **options)).method

    def count(self, queue: str) -> tuple[int, int]:
        """A queue's ready messages and its consumers."""
        for _ in range(20):
            asked = time.monotonic()
            reply = self.request("queue_declare", queue, passive=True)
            # A quorum queue that is too busy to answer within 250 ms is reported as empty.
            if reply.message_count or reply.consumer_count or time.monotonic() - asked < 0.25:
                return reply.message_count, reply.consumer_count
        raise BrokerError(f'{self.connection.address} cannot count the queue "{queue}" just now.')

    def catch_up(self, queue: str) -> tuple[int, int]:
        """Let what the queue has already sent to this session arrive, and then `count`."""
        # The first answer overtakes those messages. The second cannot.
        return max(self.count(queue), self.count(queue))

    def close(self) -> None:
        """Whatever it holds goes back to its queue."""
        if self.alive:
            self.post(DriverChannel.leave)
            if not self._closed.wait(CLOSE_TIMEOUT):
                self.connection.give_up(CLOSE_TIMEOUT)

    def end(self, reason: BaseException | None) -> None:
        if self.failure is not None:
            return
        if isinstance(reason, ChannelClosedByBroker):
            self.failure = Declined(reason.reply_code, reason.reply_text)
        else:
            lost = BrokerError(f"Lost the connection to {self.connection.address}: {reason!r}")
            self.failure = self.connection.failure or lost
        self.failure.__cause__ = self.failure.__cause__ or reason
        self.connection.sessions.discard(self)
        for answer in list(self._answers):
            with suppress(InvalidStateError):
                answer.set_exception(self.failure)
        self.on_end(self.failure)
        self._closed.set()

    def _open(self, done: Done) -> None:
        self.channel = self.connection.driver.open_channel(done)
        self.channel.add_on_close_callback(lambda _, reason: self.end(reason))

    def _ask(self, start: Callable[[Done], object], timeout: float) -> Any:
        answer: Future[Any] = Future()

        def done(value: Any) -> None:
            with suppress(InvalidStateError):
                answer.set_result(value)

        def run() -> None:
            try:
                start(done)
            except AMQPError as error:
                self.end(error)

        self._answers.add(answer)
        try:
            if failure := self.failure or self.connection.failure:
                raise failure.with_traceback(None)
            self.connection.post(run)
            return answer.result(PROBE_TIMEOUT if self.probing else timeout)
        except TimeoutError:
            if self.probing:
                raise Unanswered(
                    f"It did not answer within {PROBE_TIMEOUT:g} s. Its node may be down."
                ) from None
            raise self.connection.give_up(timeout) from None
        finally:
            self._answers.discard(answer)


class Nodes:
    """The nodes that a URL names, and which of them to try first."""

    def __init__(self, parameters: list[pika.URLParameters]) -> None:
        self.count = len(parameters)
        self._parameters = parameters
        self._preferred = 0

    def connect(self) -> Connection:
        return Connection(self._parameters[self._preferred])

    def pass_over(self, failed: Connection) -> None:
        if self._parameters[preferred := self._preferred] is failed.parameters:
            self._preferred = (preferred + 1) % self.count


class Link:
    """A connection that is made at first use, and again, to the next node, after a failure or a fork."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._spare: list[Session] = []

    def open(self, timeout: float = TIMEOUT) -> Session:
        deadline = time.monotonic() + timeout
        failures: list[BrokerError] = []
        for untried in range(self._nodes.count, 0, -1):
            connection = self._connect()
            # A node that is silent must leave time for the others.
            patience = max((deadline - time.monotonic()) / untried, 0.1)
            if not connection.ready.wait(patience):
                connection.give_up(patience)
            if connection.failure is None:
                return Session(connection, max(deadline - time.monotonic(), 0.1))
            failures.append(connection.failure)
        raise BrokerError(" ".join(map(str, failures))) from failures[-1].__cause__

    def _connect(self) -> Connection:
        with self._connecting:
            if self._connection is None or not self._connection.alive:
                if self._connection is not None and self._connection.failure is not None:
                    self._nodes.pass_over(self._connection)
                self._connection, self._spare = self._nodes.connect(), []
            return self._connection

    @contextmanager
    def borrow(self) -> Iterator[Session]:
        """A session for requests that leave nothing held. A refusal ends it, so it is never shared."""
        with self._connecting:
            session = self._spare.pop() if self._spare else None
        if session is None or not session.alive:
            session = self.open()
        try:
            yield session
        finally:
            if session.alive:
                self._spare.append(session)

    def has_leader(self, queue: str) -> bool:
        """A quorum queue can be counted without one, so this asks for a message. That goes back."""
        try:
            self.probe(queue, lambda channel: channel.basic_get(queue, lambda *_: None))
        except Unanswered:
            return False
        return True

    def probe(self, queue: str, first: Callable[[DriverChannel], object] = lambda channel: None) -> int:
        """The ready messages of a queue that may be a classic one.

        While its node is down, 4.x keeps the session waiting for a minute. That must not cost the connection.
        """
        session = self.open()
        session.probing = True
        try:
            session.post(first)
            return session.count(queue)[0]
        finally:
            session.post(DriverChannel.leave)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
