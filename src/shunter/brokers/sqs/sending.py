"""Sending in as few requests as order allows."""

from __future__ import annotations

import threading
import time
from collections import Counter
from copy import copy
from dataclasses import dataclass

from shunter.brokers.sqs.api import NO_QUEUE, UNTIL_THE_DEADLINE, Api, Json, SqsError
from shunter.brokers.sqs.queues import Queue


def send(api: Api, queue: Queue, entries: dict[int, Json], timeout: float) -> dict[int, SqsError]:
    """SQS may refuse one entry of a batch and take the next, so a batch holds one of each FIFO group."""
    rounds: dict[int, list[int]] = {}
    seen: Counter[str | None] = Counter()
    for index, entry in entries.items():
        rounds.setdefault(seen[group := entry.get("MessageGroupId")], []).append(index)
        seen[group] += queue.fifo
    errors: dict[int, SqsError] = {}
    stopped: dict[str | None, SqsError] = {}
    for indexes in rounds.values():
        for index in indexes:
            if earlier := stopped.get(entries[index].get("MessageGroupId")):
                problem = f"Not sent, as an earlier message of its group failed. {earlier}"
                errors[index] = SqsError(problem, NO_QUEUE if earlier.code == NO_QUEUE else "")
        indexes = [index for index in indexes if index not in errors]
        batch = [entries[index] for index in indexes]
        failed = api.batch(
            "send_message_batch", queue.address, batch, timeout=timeout, tries=UNTIL_THE_DEADLINE
        )
        for position, error in failed.items():
            errors[indexes[position]] = stopped[batch[position].get("MessageGroupId")] = error
    return errors


@dataclass(eq=False)
class _Single:
    entry: Json
    deadline: float
    done: bool = False
    error: SqsError | None = None


class SharedRequests:
    """Single sends to one queue. Whoever finds no request in flight sends all that are waiting."""

    def __init__(self, api: Api, queue: Queue, timeout: float) -> None:
        self._api = api
        self._queue = queue
        self._timeout = timeout  # The same for all, so the request in flight ends before any waiter's time.
        self._changed = threading.Condition()
        self._waiting: list[_Single] = []
        self._busy = False

    def send(self, entry: Json) -> SqsError | None:
        mine = _Single(entry, time.monotonic() + self._timeout)
        with self._changed:
            self._waiting.append(mine)
            self._changed.wait_for(lambda: mine.done or not self._busy)
            if mine.done:
                return mine.error
            singles, self._waiting, self._busy = self._waiting, [], True
        entries = {index: single.entry for index, single in enumerate(singles)}
        errors = dict.fromkeys(
            entries, SqsError("The thread that was sending was interrupted.", unknown=True)
        )
        try:
            errors = send(self._api, self._queue, entries, singles[0].deadline - time.monotonic())
        finally:
            with self._changed:
                for index, single in enumerate(singles):
                    # Each caller adds to the error that it raises, so each gets its own.
                    single.done, single.error = True, copy(errors.get(index))
                self._busy = False
                self._changed.notify_all()
        return errors.get(singles.index(mine))
