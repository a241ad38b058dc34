"""Workers' notices, as records of one locked queue.

Posting takes no lock: it adds a record, and the newest for each key counts. Whoever finds that most
records are outdated writes the others afresh and drops all that were there.
"""

from __future__ import annotations

import math
import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from shunter.brokers.rabbitmq.link import Declined
from shunter.brokers.rabbitmq.locked import LockedQueue, Record, out_of_reach

QUEUE = "shunter.notices"
_SLACK = 20  # Outdated records that are not worth a clean-up.
_RECHECK = 60.0  # The broker logs each refusal, so we do not ask again at once.


class Notice(Struct, frozen=True):
    key: str
    posted: float
    until: float
    values: dict[str, str]  # By channel.


class Notices:
    def __init__(self, queue: LockedQueue, create: bool) -> None:
        self._queue = queue
        self._create = create
        self._refused_until = 0.0
        self._posted = 0.0
        self._live = 0  # At the last read.

    def post(self, key: str, values: dict[str, str], seconds: float) -> None:
        if (records := self._count()) is None:
            return
        now = time.time()
        self._posted = max(now, math.nextafter(self._posted, math.inf))  # The clock may be set back.
        self._queue.publish([Record(msgspec.json.encode(Notice(key, self._posted, now + seconds, values)))])
        if records > 2 * self._live + _SLACK:
            self._read()

    def of(self, channel: str) -> dict[str, str] | None:
        if self._count() is None or (notices := self._read()) is None:
            return None
        return {notice.key: notice.values[channel] for notice in notices if channel in notice.values}

    def _count(self) -> int | None:
        """How many records the queue has, which is made if need be. None if we may not have one."""
        if time.monotonic() < self._refused_until:
            return None
        try:
            try:
                return self._queue.count()
            except Declined as error:
                if not (error.no_such_queue and self._create):
                    raise
            self._queue.make()
            return 0
        except Declined as error:
            self._pass_over(error)
            return None

    def _read(self) -> list[Notice] | None:
        try:
            with self._queue.lock() as lock:
                lock.append([Record()])
                records = lock.records
                newest: dict[str, Notice] = {}
                for record in records:
                    with suppress(msgspec.DecodeError):
                        notice = msgspec.json.decode(record.body, type=Notice)
                        if notice.posted >= newest.get(notice.key, notice).posted:
                            newest[notice.key] = notice
                now = time.time()
                live = [notice for notice in newest.values() if notice.values and notice.until > now]
                self._live = len(live)
                if len(records) > 2 * len(live) + _SLACK:
                    lock.append([Record(msgspec.json.encode(notice)) for notice in live] or [Record()])
                    lock.drop_through(records[-1])
                return live
        except Declined as error:
            self._pass_over(error)
            return None

    def _pass_over(self, error: Declined) -> None:
        if not out_of_reach(error):
            raise error
        self._refused_until = time.monotonic() + _RECHECK
