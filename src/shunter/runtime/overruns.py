"""End the message that no handler finishes within its lease. It kills no process, so no trial can find it."""

from __future__ import annotations

from collections.abc import Iterable

from shunter.brokers.port import Consumer
from shunter.config.model import Channel
from shunter.dispatch.retry import after_exception
from shunter.errors import WorkerError
from shunter.message import Delivery
from shunter.outcomes import Settlement, add

MOST_LOST = 25  # No run of outages is this long, so the message itself is the cause.


class Overruns:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._ids: set[str] = set()

    def note(self, deliveries: Iterable[Delivery]) -> None:
        """Remember those that the broker took back for being held too long."""
        self._ids.update(each.id for each in deliveries if self._consumer.overran(each))

    def screen(self, channel: Channel, batch: list[Delivery], settlement: Settlement) -> list[Delivery]:
        """Spend an attempt on each of those that has come back, and return the others."""
        others = []
        for each in batch:
            if each.id in self._ids:
                self._ids.remove(each.id)
                why = "The handler ran for longer than the broker lets a worker hold a message."
            elif each.lost >= MOST_LOST:
                why = f'It lost its lease {each.lost} times. Raise "lease", or use pool="process".'
            else:
                others.append(each)
                continue
            add(settlement, after_exception(channel, each, WorkerError(why)), [each])
        return others
