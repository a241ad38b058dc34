"""A small shared value, kept in a locked queue.

The first record with the highest revision counts. A writer adds the next revision before it drops
the older ones.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from shunter.brokers.rabbitmq.link import TIMEOUT, Declined, Unanswered
from shunter.brokers.rabbitmq.locked import Held, Lock, LockedQueue, Record, out_of_reach
from shunter.errors import BrokerError

T = TypeVar("T")

_REVISION = "shunter-revision-1"  # The number is the version of the stored format.
# A record that is only ever read would keep the queue's log from being cut, and would be dropped
# under a policy with a delivery limit. So a reader writes it afresh after a few looks.
_MOST_LOOKS = 2
_RENEWAL_TIMEOUT = 3.0
_RENEWAL_PAUSE = 60.0  # After one that failed, as under an alarm or without the permission to write.
_DOWN_PAUSE = 20.0  # So that not every read waits for a node that is down.

log = logging.getLogger("shunter.rabbitmq")


class Register(Generic[T]):
    """One that is missing or forbidden has no value. One that cannot be read just now raises."""

    def __init__(self, queue: LockedQueue, kind: type[T], create: bool) -> None:
        self._queue = queue
        self._kind = kind
        self._create = create
        self._renew_from = 0.0

    def read(self) -> T | None:
        try:
            with self._queue.lock() as lock:
                if (latest := _latest(lock)) is None:
                    return None
                if latest.looks >= _MOST_LOOKS and time.monotonic() >= self._renew_from:
                    self._renew_from = time.monotonic() + _RENEWAL_PAUSE
                    with suppress(BrokerError):
                        _write(lock, latest, latest.body, _RENEWAL_TIMEOUT)
                        self._renew_from = 0.0
                return msgspec.json.decode(latest.body, type=self._kind)
        except Declined as error:
            self._pass_over(error)
            return None

    def update(self, change: Callable[[T | None], T]) -> bool:
        """Whether there is a register to write to. `change` runs under the lock, perhaps more than once."""
        try:
            if self._create:
                self._queue.make()
            with self._queue.lock() as lock:
                while True:
                    latest = _latest(lock)
                    value = msgspec.json.decode(latest.body, type=self._kind) if latest else None
                    if (changed := change(value)) == value:
                        return True
                    if _write(lock, latest, msgspec.json.encode(changed), TIMEOUT):
                        return True
        except Declined as error:
            self._pass_over(error)
            if not error.no_such_queue:
                log.warning('Cannot update the queue "%s". %s', self._queue.name, error)
            return False

    def _pass_over(self, error: Declined) -> None:
        if not out_of_reach(error):
            raise error


class FormerRegister(Register[T]):
    """A register in the classic queue where release 0.1 keeps it. That lives on one node, which may be down."""

    def __init__(self, queue: LockedQueue, kind: type[T]) -> None:
        super().__init__(queue, kind, create=False)
        self._absent = False  # Where there is none, we ask only once.
        self._down_until = 0.0

    def read(self) -> T | None:
        return super().read() if self._is_there() else None

    def update(self, change: Callable[[T | None], T]) -> bool:
        return self._is_there() and super().update(change)

    def _is_there(self) -> bool:
        if self._absent:
            return False
        if time.monotonic() >= self._down_until:
            try:
                self._queue.probe()
            except Declined as error:
                self._pass_over(error)
                self._absent = True
            except Unanswered:
                self._down_until = time.monotonic() + _DOWN_PAUSE
        if time.monotonic() < self._down_until:
            raise BrokerError(f'The queue "{self._queue.name}" does not answer. Its node may be down.')
        return not self._absent


def _revision(record: Held | None) -> int:
    revision = record.headers.get(_REVISION) if record else None
    return revision if isinstance(revision, int) else 0


def _latest(lock: Lock) -> Held | None:
    return max(filter(_revision, lock.records), key=_revision, default=None)


def _write(lock: Lock, latest: Held | None, body: bytes, timeout: float) -> bool:
    """False if a writer who had lost the lock got in first."""
    last = lock.records[-1]
    ours = lock.append([Record(body, {_REVISION: _revision(latest) + 1})], timeout)
    winner = _latest(lock)
    if won := winner is not None and winner.id == ours:
        lock.drop_through(last)
    return won
