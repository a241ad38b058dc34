"""The stage that gives each message of a channel to the pool of the one handler that takes it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.dispatch.handler import Handler
from shunter.dispatch.lookahead import Lookahead
from shunter.dispatch.performer import Performer
from shunter.dispatch.pool import Pool
from shunter.dispatch.processes import ProcessPool, check_importable
from shunter.dispatch.tasks import TaskPool
from shunter.dispatch.threads import ThreadPool
from shunter.dispatch.versions import code_version, declared_version
from shunter.errors import UnreadableBody
from shunter.message import Delivery
from shunter.outcomes import Dead, Outcome, Settlement, add, is_refusal
from shunter.rules import Matcher


class Dispatcher:
    runs_user_code = True

    def __init__(
        self,
        channel: Channel,
        handlers: Sequence[Handler],
        brokers: Brokers,
        hooks: Sequence[Any],
        loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        """Checks everything and starts nothing."""
        handlers = sorted(handlers, key=lambda handler: handler.when is None)
        self.kind = "router" if handlers[0].routes else "handlers"
        self.name = ", ".join(handler.name for handler in handlers)
        self._performers = [Performer(handler, channel, brokers, hooks) for handler in handlers]
        for performer in self._performers:
            if performer.handler.pool == "process":
                check_importable(performer)
        self.version = declared_version(handlers)
        self.code_version = code_version(handlers, self.version)
        conditions = [handler.when for handler in handlers if handler.when is not None]
        self._matcher = Matcher(conditions) if conditions else None
        self._has_default = len(conditions) < len(handlers)
        self._loop = loop
        self._pools: list[Pool] = []
        self._decided: Settlement = {}
        self._lookahead = Lookahead(self._pools)

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        for performer in self._performers:
            if performer.handler.is_async:
                self._pools.append(TaskPool(performer, wake, self._loop()))
            else:
                kind = ProcessPool if performer.handler.pool == "process" else ThreadPool
                self._pools.append(kind(performer, wake))

    @property
    def busy_seconds(self) -> float:
        return sum(pool.busy_seconds for pool in self._pools)

    def room(self) -> int:
        return self._pools[0].room() if len(self._pools) == 1 else self._lookahead.room()

    def accept(self, deliveries: list[Delivery]) -> None:
        sorted_out = self._sort(self._matcher, deliveries) if self._matcher else {self._pools[0]: deliveries}
        if len(self._pools) > 1:
            self._lookahead.feed(sorted_out, self._decided)
        elif sorted_out:
            self._pools[0].feed(sorted_out[self._pools[0]])
        if self._decided:
            self._wake()

    def finished(self) -> Settlement:
        settlement, self._decided = self._decided, {}
        self._lookahead.turn()
        for pool in self._pools:
            pool.collect(settlement)
        return settlement

    def declines(self, outcome: Outcome) -> bool:
        return is_refusal(outcome)

    def recall(self, settlement: Settlement) -> None:
        for pool in self._pools:
            pool.recall(settlement)

    def longest_running(self) -> tuple[Delivery, float] | None:
        running = filter(None, [pool.longest_running() for pool in self._pools])
        return max(running, key=lambda entry: entry[1], default=None)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _sort(self, matcher: Matcher, deliveries: list[Delivery]) -> dict[Pool, list[Delivery]]:
        by_match: dict[tuple[int, ...], list[Delivery]] = {}
        for delivery, match in zip(deliveries, matcher.match_many(deliveries), strict=True):
            if isinstance(match, UnreadableBody):
                add(self._decided, Dead("invalid", "the body cannot be read", str(match)), [delivery])
            else:
                by_match.setdefault(match, []).append(delivery)
        by_pool = {}
        for match, taken in by_match.items():
            if len(match) == 1 or (not match and self._has_default):
                by_pool[self._pools[match[0] if match else -1]] = taken
            else:
                add(self._decided, self._untaken(match), taken)
        return by_pool

    def _untaken(self, match: tuple[int, ...]) -> Dead:
        handlers = [pool.handler for at, pool in enumerate(self._pools) if not match or at in match]
        wishes = "; ".join(f"{handler.name} takes {handler.when}" for handler in handlers)
        if match:
            names = " and ".join(handler.name for handler in handlers)
            return Dead("ambiguous", f"{names} take it", f"Several handlers take this message: {wishes}.")
        return Dead("no-receiver", "no handler takes it", f"No handler takes this message: {wishes}.")
