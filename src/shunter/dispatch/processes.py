"""Run CPU-bound handlers in child processes, each attended by one thread of the worker."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from shunter import django_support
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel, Config
from shunter.dispatch.performer import Job, Performer, Results
from shunter.dispatch.retry import after_crash, after_exception
from shunter.dispatch.threads import ThreadPool
from shunter.errors import WorkerError
from shunter.message import Delivery, Headers
from shunter.outcomes import Ack, Committed, Dead, Forward, Outage, Requeue

CHILD_NAME = "shunter-handler"
_OUTCOMES: dict[str, Any] = {kind.__name__: kind for kind in (Ack, Committed, Dead, Forward, Outage, Requeue)}


def check_importable(performer: Performer) -> None:
    """A child starts afresh and finds our functions by name, as a forked one could inherit a held lock."""
    try:
        _functions(performer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise performer.handler.error(
            f"runs in a process, so it and any @app.around function must be at module level ({error})."
        ) from None


def _functions(performer: Performer) -> bytes:
    """Packed apart, because unpacking imports the user's modules, which must wait for Django's set-up."""
    return pickle.dumps((performer.handler, performer.hooks))


def when_parent_ends(act: Callable[[], object]) -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            act()

    threading.Thread(target=watch, daemon=True).start()


class ProcessPool(ThreadPool):
    def __init__(self, performer: Performer, wake: Callable[[], None]) -> None:
        super().__init__(performer, wake)
        self._children: set[_Child] = set()

    def close(self) -> None:
        super().close()
        for child in list(self._children):
            child.kill()

    @contextmanager
    def _equip(self) -> Iterator[Callable[[Job], Results]]:
        child = _Child(self.performer)
        self._children.add(child)
        try:
            yield child.perform
        finally:
            child.kill()
            self._children.discard(child)


class _Child:
    def __init__(self, performer: Performer) -> None:
        self._performer = performer
        self._start()

    def _start(self) -> None:
        performer, context = self._performer, multiprocessing.get_context("spawn")
        self._pipe, its_end = context.Pipe()
        settings = (its_end, _functions(performer), performer.channel, performer.brokers.config)
        self._process = context.Process(target=_serve, args=settings, name=CHILD_NAME, daemon=True)
        self._process.start()
        its_end.close()
        try:
            self._pipe.recv_bytes()
        except EOFError:
            raise WorkerError(
                f'The process for handler "{performer.handler.name}" could not start. Its own error is above.'
            ) from None

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def perform(self, job: Job) -> Results:
        if not self._process.is_alive():
            self._start()
        performer = self._performer
        sent = job if performer.transactional else [replace(delivery, token=None) for delivery in job]
        try:
            self._pipe.send_bytes(msgspec.msgpack.encode([astuple(delivery) for delivery in sent]))
            if self._pipe.poll(performer.handler.timeout):
                replies = msgspec.msgpack.decode(self._pipe.recv_bytes())
                return [(job[at], msgspec.convert(fields, _OUTCOMES[kind])) for at, kind, fields in replies]
        except (EOFError, OSError):
            self.kill()
            return [(delivery, after_crash(delivery, alone=len(job) == 1)) for delivery in job]
        self.kill()
        error = TimeoutError(f"{performer.handler.name} ran longer than {performer.handler.timeout:g} s")
        return [(delivery, after_exception(performer.channel, delivery, error)) for delivery in job]


def _serve(pipe: Connection, functions: bytes, channel: Channel, config: Config) -> None:
    django_support.set_up()
    handler, hooks = pickle.loads(functions)
    # A signal to the whole process group is for the worker, which lets running handlers finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    when_parent_ends(lambda: os._exit(1))
    performer = Performer(handler, channel, Brokers(config), hooks)
    pipe.send_bytes(b"ready")
    while True:
        try:
            received = [Delivery(*fields) for fields in msgspec.msgpack.decode(pipe.recv_bytes())]
        except EOFError:
            return
        job = [replace(delivery, headers=Headers(delivery.headers)) for delivery in received]
        places = {id(delivery): at for at, delivery in enumerate(job)}
        replies = [
            (places[id(each)], type(outcome).__name__, outcome) for each, outcome in performer.perform(job)
        ]
        with suppress(OSError, ValueError):
            sys.stdout.flush()  # This process ends by being killed.
        pipe.send_bytes(msgspec.msgpack.encode(replies))
