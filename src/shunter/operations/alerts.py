"""Rounds of looking for trouble and telling people of it.

Processes take turns through the store, so one looks at a time and each alert is sent once. Where there
is no store, or it does not answer, each process goes by its own memory: twice is better than never.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from uuid import uuid4

import msgspec

from shunter.brokers.registry import Brokers, is_sql
from shunter.brokers.sql.records import Records
from shunter.brokers.sql.store import search
from shunter.brokers.sql.store.heaps import Heap
from shunter.config.model import Alerts, AlertTarget
from shunter.errors import BrokerError
from shunter.operations import incidents
from shunter.operations.doctor import doctor_of
from shunter.operations.ledger import KIND, Failure, Ledger, Trouble, ledger_key, stored_ledger, target_key
from shunter.operations.survey import Survey
from shunter.operations.symptoms import failing_targets
from shunter.operations.targets import PartlyDelivered, Undelivered, deliver
from shunter.runtime.heartbeat import Heartbeat
from shunter.runtime.warnings import one_line
from shunter.text import counted

log = logging.getLogger("shunter.alerts")

ROUND_SECONDS = 5.0
# A round that costs more comes less often, to take no more than this share of a core.
_SHARE_OF_A_CORE = 0.004
# RabbitMQ and SQS are asked queue by queue, on threads that are not timed, and SQS bills each request.
_LEAST_SECONDS_PER_QUEUE = 0.5
_QUEUES_PER_NOTICE = 20
_LONGEST_PAUSE = 300.0
_TURN_SECONDS = 60.0
_LEDGER_KEPT = 30 * 86400.0
_CAUSES_NAMED = 3
_QUOTED = 200

Findings = tuple[Survey, list[Trouble]]


class Alarm:
    """`own` is the report of the worker that it runs in."""

    def __init__(self, brokers: Brokers, own: Callable[[], Heartbeat] | None = None) -> None:
        self._brokers = brokers
        self._own = own
        self._doctor = doctor_of(brokers)
        self._token = uuid4().bytes
        self._due = time.monotonic() + ROUND_SECONDS
        self._cost = 0.0
        self._fault = ""
        self._unsaved = False
        self._causes: dict[Heap, list[search.Cause]] = {}

    def keep_watch(self) -> None:
        """Call this every second or so. Whatever goes wrong here must not end a worker."""
        if time.monotonic() >= self._due:
            try:
                self.round()
            except Exception as error:
                if self._fault != repr(error):
                    log.exception("alerts could not be evaluated")
                self._fault = repr(error)
            self._due = max(self._due, time.monotonic() + ROUND_SECONDS)

    def round(self, findings: Findings | None = None) -> list[Trouble]:
        """Look and tell, unless another process just has. Return the targets that fail.

        A caller that brings its `findings` has shown them already, so the log is left out.
        """
        brokers = self._brokers
        alerts, records = brokers.config.alerts, None
        ledger = self._doctor.ledger
        with suppress(BrokerError):
            if (store := brokers.store) and store.database.exists():
                if not self._take_turn(store.records, alerts, early=findings is not None):
                    return list(failing_targets(alerts.to, stored_ledger(brokers) or ledger))
                # What was told while the store was away must not be forgotten.
                ledger = self._doctor.ledger = ledger if self._unsaved else stored_ledger(brokers) or ledger
                records = store.records
        self._unsaved = records is None
        try:
            pause = self._evaluate(ledger, findings)
            ledger.next_round_at = brokers.clock() + pause
            self._due = time.monotonic() + pause
            for target in {target_key(each): each for each in alerts.to}.values():
                told = not (target.log and findings) and self._tell(
                    ledger, alerts, target, findings is not None
                )
                if told and not self._save(records, alerts, ledger, keep_turn=True):
                    break
        finally:
            self._save(records, alerts, ledger, keep_turn=False)
        return list(failing_targets(alerts.to, ledger))

    def _take_turn(self, records: Records, alerts: Alerts, *, early: bool) -> bool:
        key, turn = ledger_key(alerts), f"{ledger_key(alerts)} turn"

        def is_free(found: dict[str, bytes]) -> bool:
            due = msgspec.json.decode(found[key], type=Ledger).next_round_at if key in found else 0.0
            # A time too far ahead comes from a wrong clock.
            too_soon = not early and 0 < due - self._brokers.clock() <= _LONGEST_PAUSE
            return found.get(turn, self._token) == self._token and not too_soon

        if not is_free(records.read(KIND)):
            return False
        with records.locked(KIND) as held:
            if free := is_free(held.read(KIND)):
                held.write(KIND, turn, self._token, _TURN_SECONDS)
            return free

    def _save(self, records: Records | None, alerts: Alerts, ledger: Ledger, *, keep_turn: bool) -> bool:
        """False if the turn has passed to another process."""
        if records is None:
            return True
        key, turn = ledger_key(alerts), f"{ledger_key(alerts)} turn"
        try:
            with records.locked(KIND) as held:
                if held.read(KIND).get(turn, self._token) != self._token:
                    return False
                held.write(KIND, key, msgspec.json.encode(ledger), _LEDGER_KEPT)
                held.write(KIND, turn, self._token, _TURN_SECONDS if keep_turn else 0)
        except BrokerError:
            self._unsaved = True
        return True

    def _evaluate(self, ledger: Ledger, findings: Findings | None) -> float:
        """Bring the ledger up to date, and return the pause before the next round."""
        brokers, started = self._brokers, time.thread_time()
        survey, troubles = findings or self._doctor.look(brokers, self._own() if self._own else None)
        found = [*self._dead_letters(survey), *((trouble, []) for trouble in troubles)]
        if self._own and brokers.store is None and os.environ.get("SHUNTER_WORKER", "0") != "0":
            # The first of `--workers` speaks for all, but for what only this process knows.
            found = [each for each in found if each[0].kind in ("stuck-handler", "alert-failing")]
        ledger.sightings = survey.sightings
        incidents.follow(ledger, found, brokers.clock(), blind=bool(survey.outages))
        # The lesser of two, since imports and proofs are paid for only once.
        before, self._cost = self._cost, time.thread_time() - started
        asking = sum(
            max(_LEAST_SECONDS_PER_QUEUE, brokers.of(channel).notice_interval / _QUEUES_PER_NOTICE)
            for channel in survey.channels.values()
            if not is_sql(brokers.url_of(channel))
        )
        pause = max(ROUND_SECONDS, min(before, self._cost) / _SHARE_OF_A_CORE, asking)
        return min(pause, _LONGEST_PAUSE)

    def _tell(self, ledger: Ledger, alerts: Alerts, target: AlertTarget, at_once: bool) -> bool:
        """Whether there was anything to try."""
        key, now = target_key(target), self._brokers.clock()
        failure, owed = ledger.failures.get(key), incidents.owed(ledger, target, alerts.repeat, now)
        if not owed or (failure and now < failure.retry_at and not at_once):
            return False
        try:
            deliver(alerts, target, [incidents.item(each, target, now) for each in owed])
        except Undelivered as error:
            tries = failure.tries + 1 if failure else 1
            retry_at = now + min(ROUND_SECONDS * 2.0 ** min(tries - 1, 10), _LONGEST_PAUSE)
            ledger.failures[key] = Failure(str(error), tries, retry_at)
            if failure is None:
                log.error("%s", next(failing_targets((target,), ledger)).problem)
            if not isinstance(error, PartlyDelivered):
                return True
        else:
            ledger.failures.pop(key, None)
        incidents.mark_told(owed, target, now)
        return True

    def _dead_letters(self, survey: Survey) -> Iterator[tuple[Trouble, list[str]]]:
        known, self._causes = self._causes, {}
        for name, count in survey.dead().items():
            causes, quotes = [], ""
            for heap in survey.heaps.get(name, ()):
                same = heap._replace(oldest_seconds=0.0)
                with suppress(BrokerError):
                    self._causes[same] = (
                        known.get(same) or search.Search(heap.database, name, search.Filter()).summary()
                    )
                    causes += self._causes[same]
                    quotes = _quotes(survey.config.alerts, heap)
            causes.sort(key=lambda cause: -cause.last)
            named = [
                f"{each.count:,} {each.reason} ({one_line(each.cause)})" for each in causes[:_CAUSES_NAMED]
            ]
            named += [counted(len(causes) - _CAUSES_NAMED, "more cause")] if causes[_CAUSES_NAMED:] else []
            problem = f'"{name}" has {counted(count, "dead letter")}{": " if named else ""}{", ".join(named)}.{quotes}'
            trouble = Trouble("dead-letters", name, problem, f'See them with "shunter dead list {name}".')
            yield trouble, [f"{each.reason} {each.cause}" for each in causes]


def _quotes(alerts: Alerts, heap: Heap) -> str:
    """What may be personal, and so is told only on request."""
    quotes = ""
    if alerts.include_text or alerts.include_body:
        for letter in search.load(heap.database, [heap.newest_ref])[0]:
            if alerts.include_text:
                text = (
                    letter.errors[-1].error if letter.reason == "failed" and letter.errors else letter.detail
                )
                quotes += f" The latest says: {one_line(text[:_QUOTED])}"
            if alerts.include_body:
                quotes += f" The latest body: {one_line(letter.body[:_QUOTED].decode(errors='replace'))}"
    return quotes
