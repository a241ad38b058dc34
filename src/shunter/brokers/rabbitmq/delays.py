"""The way of a delayed message through wait queues. No I/O.

A message expires only at the head of its queue, so unlike delays cannot share one. A delay is therefore
split into steps of 250 ms times a power of two, each with its own queue, and the broker passes the
message from the shortest to the longest: 10 s is 2 s and then 8 s. Each step's queue expires its
messages into an exchange of the same name, where a header chooses the next queue. The last queue keeps
nothing, and feeds the channel's.

Only the first stop can be cut short. It takes the remainder, and there a message can be held up by
another for that step's length, which is a sixteenth of the delay or 250 ms at most. A remainder that
would need still smaller steps is rounded up, by under a sixty-fourth of the delay.

A backoff has jitter anyway. It makes one stop, shared with backoffs up to twice as long.
"""

from __future__ import annotations

import math
import re
from itertools import pairwise
from typing import Any, NamedTuple

RETRY_PREFIX = "shunter.retry."
DELAY_PREFIX = "shunter.delay."

_SHORTEST = 250
_SHORT = _SHORTEST // 2  # Stands for what is left below the shortest step.
_COARSEST, _FINEST = 16, 128  # A remainder's step is between these fractions of the delay.


class Stop(NamedTuple):
    """A wait queue. One with no `target` expires its messages into its exchange."""

    queue: str
    label: str
    ttl: int | None = None  # In milliseconds.
    target: str | None = None

    @property
    def header(self) -> str:
        """The header that holds the label of the next stop."""
        return f"shunter-after-{self.label}"

    @property
    def arguments(self) -> dict[str, Any]:
        # Before 3.12, a queue that fails over together with the next can stall until their node is back.
        arguments: dict[str, Any] = {"x-queue-leader-locator": "balanced"}
        if self.ttl is not None:
            arguments["x-message-ttl"] = self.ttl
        if self.target is None:
            return arguments | {"x-dead-letter-exchange": self.queue}
        return arguments | {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self.target}


class Route(NamedTuple):
    stops: list[Stop]
    seconds: list[float]  # At each stop.
    neighbours: list[Stop]  # The steps that similar delays need.

    @property
    def headers(self) -> dict[str, str]:
        return {stop.header: following.label for stop, following in pairwise(self.stops)}

    def entry(self, spent: float) -> tuple[Stop, float]:
        """Where to join when so many seconds have passed, and how long after the start to leave there."""
        elapsed = 0.0
        for stop, seconds in zip(self.stops, self.seconds, strict=True):
            elapsed += seconds
            if elapsed > spent:
                return stop, elapsed
        return self.stops[-1], elapsed


def backoff_route(queue: str, delay: float) -> Route:
    label = f"max{_SHORTEST * 2 ** math.ceil(math.log2(max(delay * 1000 / _SHORTEST, 1)))}ms"
    return Route([Stop(f"{RETRY_PREFIX}{label}.{queue}", label, target=queue)], [delay], [])


def delay_route(queue: str, delay: float) -> Route:
    total = left = max(math.ceil(round(delay * 1000, 3)), 1)
    steps = [_SHORTEST << power for power in reversed(range((total // _SHORTEST).bit_length()))] + [_SHORT]
    steps = [step for step in steps if step * _FINEST > total]
    stops, seconds = [Stop(f"{DELAY_PREFIX}over.{queue}", "over", 0, queue)], [0.0]
    for step in steps:
        whole = left >= step > _SHORT
        if left and (whole or step * _COARSEST <= total or step == _SHORT):
            wait = step if whole else left
            stops.insert(0, _step(queue, step))
            seconds.insert(0, wait / 1000)
            left -= wait
    if left:
        return delay_route(queue, (total - left + steps[-1]) / 1000)
    return Route(stops, seconds, [_step(queue, step) for step in steps])


def position(queue: str) -> float:
    """A key that sorts wait queues in the order in which a message can pass them."""
    found = re.match(rf"{re.escape(DELAY_PREFIX)}(?:(\d+)ms|short)\.", queue)
    return int(found[1] or _SHORT) if found else math.inf


def _step(queue: str, step: int) -> Stop:
    label, ttl = ("short", None) if step == _SHORT else (f"{step}ms", step)
    return Stop(f"{DELAY_PREFIX}{label}.{queue}", label, ttl)
