"""One look at the live system. It changes nothing, and a broker that is down is part of what it sees."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple, cast

from shunter.brokers.port import Broker, Stats
from shunter.brokers.registry import Brokers, is_sql
from shunter.brokers.sql.broker import SqlBroker
from shunter.brokers.sql.store.heaps import Heap, heaps
from shunter.brokers.sql.store.retries import Retried, most_tried, with_notes
from shunter.brokers.sql.store.writer import in_hand_while_locked
from shunter.config.model import Channel
from shunter.dispatch import notes
from shunter.dispatch.retry import backoff
from shunter.errors import BrokerError, ConfigError
from shunter.operations.ledger import Ledger, Sighting, stored_ledger
from shunter.runtime import heartbeat
from shunter.runtime.heartbeat import Heartbeat, Reading
from shunter.runtime.pauses import paused
from shunter.runtime.subscriptions import with_subscriptions

if TYPE_CHECKING:
    from shunter.brokers.sql.postgres import OpenTransaction, PostgresBroker

_SIGHTING_LASTS = 900.0
_DOUBLINGS = 64


def least_time(channel: Channel, failures: int) -> float:
    """How long it takes at least to fail so often."""
    waits = [backoff(channel, attempt, 1.0) for attempt in range(1, min(failures, _DOUBLINGS))]
    return sum(waits) + max(0, failures - _DOUBLINGS) * backoff(channel, _DOUBLINGS, 1.0)


class Reader(NamedTuple):
    worker: Heartbeat
    reading: Reading

    def __str__(self) -> str:
        return f"process {self.worker.pid} on {self.worker.host}"


class Survey:
    """`own` is the report of the worker that looks, which knows more than it may have been able to store."""

    def __init__(self, brokers: Brokers, remembered: Ledger, own: Heartbeat | None = None) -> None:
        self.brokers = brokers
        self.config = config = brokers.config
        self.outages: dict[str, str] = {}  # By the broker's title.
        self.ledger = remembered
        self.channels: dict[str, Channel] = dict(config.channels)
        self.routers = {router.source: router for router in config.routers.values()}
        self.stats: dict[str, Stats] = {}
        self.missing: set[str] = set()  # The channels that RabbitMQ or SQS has no queue for.
        self.paused: dict[str, float] = {}
        self.workers: list[Heartbeat] = [own] if own else []
        self.silent: list[Heartbeat] = []
        self.sees_workers = False
        self.quiet_seconds = heartbeat.KEPT_SECONDS  # Since any worker last wrote to the store.
        self.locked_in: list[tuple[str, str]] = []
        self.heaps: dict[str, list[Heap]] = defaultdict(list)
        self.transactions: list[OpenTransaction] = []
        self.retried: dict[str, Retried] = {}
        self.put_off: dict[str, tuple[float, str]] = {}  # For how long, and the message's id.
        self.stranded: dict[str, list[tuple[str, int]]] = defaultdict(list)  # Where, and how many.
        self._down: set[Broker] = set()

        self._count()
        self._ask_the_store()
        self._ask_the_databases()
        self._find_endless_retries()
        self._find_stranded()
        self.now = brokers.clock()
        self.readers: dict[str, list[Reader]] = defaultdict(list)
        for worker in self.workers:
            for name, reading in worker.channels.items():
                self.readers[name].append(Reader(worker, reading))
        self.sightings = {
            name: self._sight(name, stats, remembered.sightings.get(name), self.ledger.sightings.get(name))
            for name, stats in self.stats.items()
            if stats.ready or stats.dead or name in remembered.sightings or len(self.readers[name]) > 1
        }

    def queued_dead(self, name: str) -> int:
        """The dead letters that lie in a queue of RabbitMQ or SQS."""
        if name not in self.stats or is_sql(self.brokers.url_of(self.channels[name])):
            return 0
        return self.stats[name].dead

    def dead(self) -> dict[str, int]:
        counts = {name: self.queued_dead(name) for name, stats in self.stats.items() if stats.dead}
        for name, found in self.heaps.items():
            counts[name] = counts.get(name, 0) + sum(heap.size for heap in found)
        return {name: count for name, count in counts.items() if count}

    def known_wait(self, name: str) -> float | None:
        """The broker's own figure, unless it may be that of a message in a blocked group."""
        stats = self.stats[name]
        return None if stats.blocked else stats.oldest_seconds

    @contextmanager
    def _asking(self, broker: Broker) -> Iterator[None]:
        try:
            yield
        except BrokerError as error:
            self._down.add(broker)
            self.outages.setdefault(broker.title, str(error))

    def _count(self) -> None:
        with self._asking(self.brokers.default):
            read = {name for worker in self.workers for name in worker.channels}
            self.channels = {
                channel.name: channel
                for channel in self.brokers.channels()
                if self.brokers.watches(channel.name) or channel.name in read
            }
        for broker, channels in self.brokers.by_broker(self.channels.values()).items():
            if broker not in self._down:
                with self._asking(broker):
                    channels = self.brokers.in_force(channels)
                    self.channels |= {channel.name: channel for channel in channels}
                    found = broker.stats(channels)
                    self.stats |= {channel.name: found.get(channel.name, Stats()) for channel in channels}
                    if not isinstance(broker, SqlBroker):
                        self.missing |= {channel.name for channel in channels} - found.keys()

    def _ask_the_store(self) -> None:
        brokers, store = self.brokers, self.brokers.store
        if store is None or store in self._down:
            return
        with self._asking(store):
            self.ledger = stored_ledger(brokers) or self.ledger
            self.paused = paused(brokers)
            self.routers = {name: with_subscriptions(brokers, each) for name, each in self.routers.items()}
            # By the database's clock, since a worker's own may be wrong.
            time_left = store.records.time_left(heartbeat.KIND)
            known = {worker.id for worker in self.workers}
            for worker in heartbeat.heartbeats(brokers):
                silence = heartbeat.KEPT_SECONDS - time_left.get(worker.id, heartbeat.KEPT_SECONDS)
                self.quiet_seconds = min(self.quiet_seconds, silence)
                if worker.id not in known:
                    (self.workers if silence < heartbeat.SILENT_SECONDS else self.silent).append(worker)
            self.sees_workers = True
            unheard = self.quiet_seconds >= heartbeat.SILENT_SECONDS
            busy = any(stats.ready or stats.leased for stats in self.stats.values())
            if store.title == "SQLite" and unheard and busy and store.database.exists():
                self.locked_in = in_hand_while_locked(store.database)

    def _ask_the_databases(self) -> None:
        every = [self.brokers.store, *self.brokers.by_broker(self.channels.values())]
        seen = set()
        for broker in dict.fromkeys(every):
            if not isinstance(broker, SqlBroker) or broker in self._down:
                continue
            with self._asking(broker):
                if broker.database.exists() and broker.database.identity not in seen:
                    seen.add(broker.database.identity)
                    for heap in heaps(broker.database):
                        self.heaps[heap.channel].append(heap)
                    if broker.title == "PostgreSQL" and (
                        old := cast("PostgresBroker", broker).oldest_transaction()
                    ):
                        self.transactions.append(old)

    def _find_endless_retries(self) -> None:
        """Only where a message can go on failing for long before it is a dead letter."""
        for name, stats in self.stats.items():
            if not (stats.delayed or stats.leased or stats.ready):
                continue
            broker, most = self.brokers.of(channel := self.channels[name]), channel.max_attempts
            endless = most is None or least_time(channel, most) > self.config.alerts.stale_after
            if isinstance(broker, SqlBroker) and broker not in self._down:
                with self._asking(broker):
                    if endless and (found := most_tried(broker.database, name)):
                        self.retried[name] = found
                    noted = (
                        with_notes(broker.database, name, notes.NO_ATTEMPT)
                        if stats.delayed or stats.ready
                        else ()
                    )
                    if spans := [(notes.put_off_for(each), each.id) for each in noted]:
                        self.put_off[name] = max(spans)

    def _find_stranded(self) -> None:
        """Messages that a change of a channel's `broker` has left on one of the others."""
        for place in [None, *self.config.brokers] if self.config.brokers else ():
            url = self.brokers.url_of(Channel("", broker=place))
            elsewhere = [each for each in self.config.channels.values() if self.brokers.url_of(each) != url]
            # A broker that holds none of our channels may be down, or lack its driver, and that is no finding.
            with suppress(BrokerError, ConfigError):
                broker = self.brokers.of(Channel("", broker=place))
                if elsewhere and broker not in self._down:
                    self._count_stranded(
                        broker, elsewhere, f'the broker "{place}"' if place else "the default broker"
                    )

    def _count_stranded(self, broker: Broker, elsewhere: list[Channel], place: str) -> None:
        stored = broker.stored_settings([Channel(each.name) for each in elsewhere])
        for name, stats in broker.stats(list(stored.values())).items() if stored else ():
            if count := stats.ready + stats.delayed:
                self.stranded[name].append((place, count))

    def _sight(self, name: str, stats: Stats, *earlier: Sighting | None) -> Sighting:
        now, readers, ready = self.now, self.readers[name], stats.ready - stats.blocked
        recent = [each for each in earlier if each and now - each.at < _SIGHTING_LASTS]
        last = max(recent, key=lambda each: each.at, default=Sighting(now))
        handled = sum(
            sum(each.reading.counts.values()) - each.reading.counts.get("returned", 0) for each in readers
        )
        owed, fell = last.owed - (handled - last.handled), ready < last.ready
        # Counts tell when those that waited have gone only if all readers are seen, and none has left.
        counted = bool(readers) and self.sees_workers and handled >= last.handled
        afresh = not ready or owed <= 0 or (fell and not counted)
        versions = tuple(sorted({each.reading.version for each in readers}))
        return Sighting(
            at=now,
            ready=ready,
            handled=handled,
            waiting_since=now if afresh else last.waiting_since,
            owed=ready if afresh else owed,
            moved_at=now if fell or (ready and not readers and self._is_held(name)) else last.moved_at,
            attended=bool(readers),
            polled=not readers and (last.polled or (fell and not last.attended)),
            dead_since=(last.dead_since or now) if self.queued_dead(name) else None,
            versions=versions,
            versions_since=last.versions_since if versions == last.versions else now,
        )

    def _is_held(self, name: str) -> bool:
        """Whether the broker itself sees a reader at work."""
        if name in self.routers and self.sees_workers:
            return False  # A live router has a heartbeat, so these would be the leases of a dead one.
        channel = self.channels[name]
        with self._asking(broker := self.brokers.of(channel)):
            return bool(self.stats[name].leased or broker.consumers(channel))
        return False
