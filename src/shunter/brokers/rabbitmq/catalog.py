"""The list of our channels and queues, since AMQP cannot list any."""

from __future__ import annotations

from collections.abc import Callable, Collection

from msgspec import Struct

from shunter.brokers.rabbitmq.register import Register
from shunter.config.model import Channel
from shunter.errors import BrokerError

QUEUE = "shunter.channels"
FORMER_QUEUE = "shunter.catalog"


class Listing(Struct, frozen=True):
    channels: dict[str, Channel] = {}
    dead_queues: frozenset[str] = frozenset()  # Those that we created.
    wait_queues: dict[str, frozenset[str]] = {}  # By the queue that they feed.


class Catalog:
    """What the former catalog lists counts too, unless this one says otherwise. Each update copies it."""

    def __init__(self, register: Register[Listing], former: Register[Listing]) -> None:
        self._register = register
        self._former = former

    def read(self) -> Listing:
        return self._with_former(self._register.read())

    def update(self, change: Callable[[Listing], Listing]) -> None:
        self._register.update(lambda now: change(self._with_former(now)))

    def remove(self, channel: str, queue: str, dead_queues: Collection[str]) -> None:
        def without(now: Listing) -> Listing:
            return Listing(
                {name: other for name, other in now.channels.items() if name != channel},
                now.dead_queues.difference(dead_queues),
                {name: names for name, names in now.wait_queues.items() if name != queue},
            )

        self._former.update(lambda now: without(now or Listing()))
        self.update(without)

    def _with_former(self, now: Listing | None) -> Listing:
        try:
            former = self._former.read()
        except BrokerError:
            if now is None:
                raise
            return now  # Its node is down, and we have our copy.
        now = now or Listing()
        if former is None:
            return now
        return Listing(
            former.channels | now.channels,
            former.dead_queues | now.dead_queues,
            now.wait_queues
            | {
                queue: names.union(now.wait_queues.get(queue, ()))
                for queue, names in former.wait_queues.items()
            },
        )
