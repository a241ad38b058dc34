"""A handler's bounded buffer, and how far ahead its measured speed lets it fetch.

One pump thread calls the public methods. Runners, which are threads or tasks, share only two
deques and a dict with it, whose operations are atomic, so the path of a message takes no lock.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import zip_longest
from time import monotonic

from shunter.dispatch.performer import Job, Performer, Results
from shunter.message import Delivery
from shunter.outcomes import RELEASE, Outcome, Requeue, Settlement, add

AHEAD_SECONDS = 0.1
AHEAD_BYTES = 16 * 1024 * 1024
STALE_SECONDS = 1.0
_KEPT_SECONDS = 1.25  # How much unasked work a pool keeps. It outlasts the shortest delay of any broker.
_FIRST_GUESS = 0.02  # The least time between two starts, until a job has been measured.
_PUT_OFF_STEPS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0)


class Pool(ABC):
    def __init__(self, performer: Performer, wake: Callable[[], None]) -> None:
        self.performer = performer
        self.handler = performer.handler
        self.busy_seconds = 0.0
        self.failure: BaseException | None = None
        self._wake = wake
        self._job_size = self.handler.batch or 1
        self._waiting: deque[Job] = deque()
        self._running: dict[object, tuple[Job, float]] = {}
        self._done: deque[tuple[Results, float]] = deque()
        self._load = 0  # Jobs fed and not yet collected.
        self._fed = 0
        self._fed_at: deque[tuple[int, float]] = deque()
        self._ahead = 0
        self._job_seconds = 0.0
        self._job_bytes = 1.0
        self._stale_seconds = STALE_SECONDS
        self._put_off: list[tuple[float, int]] = []  # When messages come back, and how many.

    @abstractmethod
    def _hire(self, wanted: int) -> None:
        """See that this many runners are at work."""

    def close(self) -> None:
        """Start nothing more. A subclass ends its runners, and stops what they run where it can."""
        self._waiting.clear()

    def room(self) -> int:
        """How many messages to ask for. None until half the buffer is free, so that batches stay large."""
        return self._vacancies() if self._load <= self.handler.concurrency + self._ahead // 2 else 0

    def feed(self, deliveries: list[Delivery]) -> None:
        jobs = self._as_jobs(deliveries)
        self._job_bytes = 1 + sum([len(delivery.body) for delivery in deliveries]) / len(jobs)
        self._ahead = min(self._ahead, int(AHEAD_BYTES / self._job_bytes))
        self._load += len(jobs)
        self._fed += len(jobs)
        self._fed_at.append((self._fed, monotonic()))
        self._waiting.extend(jobs)
        self._hire(min(self._load, self.handler.concurrency))

    def feed_or_put_off(self, deliveries: list[Delivery], settlement: Settlement) -> bool:
        """Keep what can start soon, put off the rest, and return whether more came than was asked for."""
        self._stale_seconds = STALE_SECONDS + _KEPT_SECONDS
        crowded = len(deliveries) > self._vacancies()
        concurrency, pace = self.handler.concurrency, self._seconds_per_job()
        kept = max(concurrency, math.ceil(_KEPT_SECONDS / pace))
        size = 1 + max(len(delivery.body) for delivery in deliveries) * self._job_size
        kept = min(kept, self.handler.buffer // self._job_size, AHEAD_BYTES // size)
        fitting = max(self._vacancies(), (concurrency + kept - self._load) * self._job_size)
        if fitting:
            self.feed(deliveries[:fitting])
        if rest := deliveries[fitting:]:
            self._spread(rest, self._job_size / pace, settlement)
        return crowded

    def is_stalled(self) -> bool:
        """Whether a second or more passes between the starts of its jobs."""
        return self._seconds_per_job() >= STALE_SECONDS

    def collect(self, settlement: Settlement) -> None:
        """Add what has finished, and give back what has waited too long to start."""
        if self.failure is not None:
            raise self.failure
        if count := len(self._done):
            spent = 0.0
            last: Outcome | None = None
            group: list[Delivery] = []
            for _ in range(count):
                results, seconds = self._done.popleft()
                spent += seconds
                for delivery, outcome in results:
                    if outcome is not last:
                        last, group = outcome, settlement.setdefault(outcome, [])
                    group.append(delivery)
            self._load -= count
            self._measure(count, spent)
        started = self._fed - len(self._waiting)
        while self._fed_at and self._fed_at[0][0] <= started:
            self._fed_at.popleft()
        if self._fed_at and monotonic() - self._fed_at[0][1] > self._stale_seconds:
            self._ahead = 0
            self.recall(settlement)

    def recall(self, settlement: Settlement) -> None:
        """Give back what has not started."""
        while (job := self._take()) is not None:
            add(settlement, RELEASE, job)
            self._load -= 1

    def longest_running(self) -> tuple[Delivery, float] | None:
        running = list(self._running.values())
        if not running:
            return None
        job, since = min(running, key=lambda entry: entry[1])
        return job[0], monotonic() - since

    def _seconds_per_job(self) -> float:
        """The time between two starts: as measured, or longer if no runner has come free since."""
        now = monotonic()
        latest = max((since for _, since in list(self._running.values())), default=now)
        return max(self._job_seconds / self.handler.concurrency or _FIRST_GUESS, now - latest)

    def _spread(self, deliveries: list[Delivery], rate: float, settlement: Settlement) -> None:
        """Put a message off for a time only if twice the work for that time is here or comes back sooner."""
        now = monotonic()
        self._put_off = [(due, count) for due, count in self._put_off if due > now]
        at_hand = len(self._waiting) * self._job_size
        for step, longer in zip_longest(_PUT_OFF_STEPS, _PUT_OFF_STEPS[1:], fillvalue=0.0):
            sooner = at_hand + sum([count for due, count in self._put_off if due <= now + step])
            lacking = max(0, math.ceil(2 * longer * rate) - sooner) if longer else len(deliveries)
            some, deliveries = deliveries[:lacking], deliveries[lacking:]
            if some:
                add(settlement, Requeue(step), some)
                self._put_off.append((now + step, len(some)))

    def _as_jobs(self, deliveries: list[Delivery]) -> list[list[Delivery]]:
        """A last attempt is made alone, so that no message dies of another in its batch."""
        size, last = self._job_size, self.performer.channel.max_attempts or 0
        alone = []
        if size > 1 and last > 1:
            alone = [[each] for each in deliveries if each.attempt >= last]
            deliveries = [each for each in deliveries if each.attempt < last]
        return alone + [deliveries[start : start + size] for start in range(0, len(deliveries), size)]

    def _vacancies(self) -> int:
        return max(0, self.handler.concurrency + self._ahead - self._load) * self._job_size

    def _measure(self, count: int, spent: float) -> None:
        self.busy_seconds += spent
        self._job_seconds = (self._job_seconds + spent / count) / 2 if self._job_seconds else spent / count
        warranted = AHEAD_SECONDS * self.handler.concurrency / max(self._job_seconds, 1e-6)
        growth = self._ahead + 3 * count
        bounds = (self.handler.buffer / self._job_size, AHEAD_BYTES / self._job_bytes)
        self._ahead = int(min(warranted, growth, *bounds))

    def _take(self) -> Job | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _jobs(self, runner: object, results: list[Results]) -> Iterator[Job]:
        """Jobs for one runner until none waits. It appends each one's outcomes to `results`."""
        waiting, running, done = self._waiting, self._running, self._done
        started = monotonic()
        while (job := self._take()) is not None:
            running[runner] = job, started
            yield job
            now = monotonic()
            done.append((results.pop(), now - started))
            started = now
            if len(waiting) == self._ahead // 2:
                self._wake()
        running.pop(runner, None)
        self._wake()

    def _give_up(self, error: BaseException) -> None:
        """A runner of ours has died, which must end the worker."""
        self.failure = error
        self._wake()
