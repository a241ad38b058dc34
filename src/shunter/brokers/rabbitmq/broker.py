from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from shunter.brokers.port import SEND_TIMEOUT, Broker, Consumer, DeadQueue, Stats
from shunter.brokers.rabbitmq import driver, notices
from shunter.brokers.rabbitmq.consumer import RabbitConsumer
from shunter.brokers.rabbitmq.dead import RabbitDeadQueue
from shunter.brokers.rabbitmq.delays import RETRY_PREFIX, position
from shunter.brokers.rabbitmq.fifo import FifoConsumer
from shunter.brokers.rabbitmq.link import Link, Nodes
from shunter.brokers.rabbitmq.publisher import Publisher
from shunter.brokers.rabbitmq.sender import Sender, raise_first
from shunter.brokers.rabbitmq.topology import OWN_PREFIX, Topology, dead_queue_of, queue_of
from shunter.config.model import Channel
from shunter.errors import SendError, Unsupported
from shunter.message import Parcel
from shunter.outcomes import Dead

LONGEST_NAME = 220  # Of the broker's 255 bytes, the rest is for the prefix of a wait queue.
HANDOVER = 0.15  # How long a message may be in neither its wait queue nor its own.


class RabbitBroker(Broker):
    """It has three connections, each made at first use.

    An alarm stops the broker reading from one that publishes, so acknowledgements need another. The
    third is for declaring and counting, so that giving up on a slow answer costs no leases.
    """

    title = "RabbitMQ"
    fixed_settings = frozenset({"fifo", "max_length"})

    def __init__(self, url: str, *, create: bool = True) -> None:
        nodes = Nodes(driver.parameters(url))
        self._links = self._consuming, managing, publishing = [Link(nodes) for _ in range(3)]
        self._publisher = Publisher(publishing)
        self._topology = Topology(managing, self._publisher, create)
        self._sender = Sender(self._publisher, self._topology)
        self._notices = notices.Notices(self._topology.locked(notices.QUEUE), create)
        self._consumers: list[RabbitConsumer] = []

    def check(self, channel: Channel) -> None:
        if problem := _problem(channel):
            raise Unsupported(f'The channel "{channel.name}" cannot be on RabbitMQ as it is set: {problem}')

    def declare(self, channels: Sequence[Channel], *, update: bool) -> None:
        for channel in channels:
            self.check(channel)
        self._topology.declare(channels, update)

    def stored_settings(self, channels: Sequence[Channel]) -> dict[str, Channel]:
        stored = self._topology.catalog.read().channels
        return {channel.name: stored[channel.name] for channel in channels if channel.name in stored}

    def post_notice(self, key: str, values: Mapping[Channel, str], seconds: float) -> None:
        self._notices.post(key, {channel.name: value for channel, value in values.items()}, seconds)

    def notices(self, channel: Channel) -> dict[str, str] | None:
        return self._notices.of(channel.name)

    def describe(self, name: str, declared: Channel | None = None) -> Channel | None:
        channel = self._topology.catalog.read().channels.get(name)
        if declared is not None:
            places = {
                "queue": declared.queue,
                "dead_letters": declared.dead_letters,
                "broker": declared.broker,
            }
            channel = replace(channel or declared, **places)
        elif channel is None:
            channel = Channel(name, queue=name)  # Somebody else's queue.
            if _problem(channel):
                return None
        return channel if self._topology.count(queue_of(channel)) else None

    def channel_names(self) -> list[str]:
        channels = self._topology.catalog.read().channels
        return sorted(name for name, channel in channels.items() if self._topology.count(queue_of(channel)))

    def send(
        self,
        channel: Channel,
        parcels: Sequence[Parcel],
        *,
        delay: float = 0.0,
        timeout: float = SEND_TIMEOUT,
    ) -> dict[int, SendError]:
        return self._sender.send(channel, parcels, delay, timeout)

    def bury(self, channel: Channel, parcels: Sequence[Parcel], outcome: Dead) -> None:
        raise_first(self._sender.bury(channel, parcels, outcome), f'store a dead letter of "{channel.name}"')

    def consume(self, channel: Channel, on_ready: Callable[[], None]) -> Consumer:
        kind = FifoConsumer if channel.fifo else RabbitConsumer
        consumer = kind(self._consuming, self._topology, self._sender, channel, on_ready)
        self._consumers.append(consumer)
        for other in list(self._consumers):
            if other.closed:
                with suppress(ValueError):
                    self._consumers.remove(other)
        return consumer

    def stats(self, channels: Sequence[Channel]) -> dict[str, Stats]:
        """AMQP does not tell what other processes hold, so `leased` has only our own."""
        wait_queues = self._topology.catalog.read().wait_queues
        stats = {}
        for channel in channels:
            if counts := self._topology.count(queue_of(channel)):
                here = [consumer.holdings()[0] for consumer in self._readers(channel)]
                waiting = self._topology.ready(*wait_queues.get(queue_of(channel), ()))
                stats[channel.name] = Stats(
                    ready=counts[0] + sum(it.ready for it in here),
                    leased=sum(it.leased for it in here),
                    delayed=waiting + sum(it.delayed for it in here),
                    dead=self._topology.ready(dead_queue_of(channel)),
                )
        return stats

    def depth(self, channel: Channel) -> int:
        here = [consumer.holdings()[0] for consumer in self._readers(channel)]
        return self._topology.ready(queue_of(channel)) + sum(it.ready + it.leased for it in here)

    def consumers(self, channel: Channel) -> int:
        return (self._topology.count(queue_of(channel)) or (0, 0))[1]

    def unfinished(self, channels: Collection[Channel]) -> bool:
        if any(map(self._has_work, channels)):
            return True
        wait_queues = self._topology.catalog.read().wait_queues
        names = [name for channel in channels for name in wait_queues.get(queue_of(channel), ())]
        if not (retries := [name for name in names if name.startswith(RETRY_PREFIX)]):
            return False
        if self._topology.ready(*retries):
            return True
        time.sleep(HANDOVER)
        return self._topology.ready(*retries) > 0 or any(map(self._has_work, channels))

    def purge(self, channel: Channel) -> int:
        queue = queue_of(channel)
        queues = [*sorted(self._topology.catalog.read().wait_queues.get(queue, ()), key=position), queue]
        return sum(
            self._topology.request("queue_purge", name).message_count
            for name in queues
            if self._topology.count(name)
        )

    def delete(self, channel: Channel) -> None:
        self._topology.delete(channel)

    def dead_queue(self, channel: Channel) -> DeadQueue:
        return RabbitDeadQueue(self._topology, self._publisher, channel)

    def close(self) -> None:
        for consumer in list(self._consumers):
            consumer.close()
        for link in self._links:
            link.close()

    def _readers(self, channel: Channel) -> list[RabbitConsumer]:
        return [consumer for consumer in list(self._consumers) if consumer.channel.name == channel.name]

    def _has_work(self, channel: Channel) -> bool:
        readers = self._readers(channel)
        holdings = [reader.holdings() for reader in readers]
        if any(awaited for _, awaited in holdings):
            return True
        if channel.fifo and any(stats.delayed for stats, _ in holdings):
            return False  # The rest stand behind a head that is not awaited.
        if self._topology.ready(queue_of(channel)):
            return True
        return any(reader.fetching() or reader.holdings()[1] for reader in readers)


def _problem(channel: Channel) -> str | None:
    if channel.fifo and channel.on_exhausted == "block":
        return 'a dead letter cannot hold up its queue. Set "on_exhausted: dead".'
    if channel.queue and channel.fifo:
        return 'there is no telling whether an adopted queue keeps order. Leave out "queue" or "fifo".'
    if channel.queue and channel.max_length is not None:
        return 'an adopted queue is not redeclared. Leave out "max_length", and set the limit by a policy.'
    if channel.max_size > driver.LARGEST_MESSAGE:
        return 'it takes no message over 512 MiB. Lower "max_size".'
    for name in (queue_of(channel), dead_queue_of(channel)):
        if name.startswith(("amq.", OWN_PREFIX)):
            return f'queue names that start with "amq." or "{OWN_PREFIX}" are reserved.'
        if not (name.isprintable() and 0 < len(name.encode()) <= LONGEST_NAME):
            return f"the name of a queue must be from 1 to {LONGEST_NAME} bytes of printable text."
    return None
