"""The broker port on a SQL database."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy

import msgspec

from shunter.brokers.port import BATCH_BYTES, SEND_TIMEOUT, Broker, BrokerTransaction, Consumer, Stats
from shunter.brokers.sql import channels as stored
from shunter.brokers.sql import dead_letters, leases, reports, settling, upkeep
from shunter.brokers.sql.database import Database
from shunter.brokers.sql.records import Records
from shunter.brokers.sql.sending import Committer
from shunter.brokers.sql.shared_commit import Send, SharedCommit
from shunter.brokers.sql.watcher import Watcher
from shunter.config.model import Channel
from shunter.errors import SendError, UnknownChannel, Unsupported
from shunter.message import Delivery, Parcel
from shunter.outcomes import Dead, Settlement, died

_NOTICE = "notice"  # The kind of record.
_SWEPT_AT_ONCE = 1000
# Counting a deep channel for each batch would take longer than routing the batch, so the count is reused.
_DEEP = 20_000
_DEPTH_LASTS_PER_MESSAGE = 2e-6


class SqlBroker(Broker):
    forwards_atomically = True

    def __init__(self, database: Database) -> None:
        self.database = database
        self.records = Records(database)
        self.on_close: list[Callable[[], None]] = []
        self._depths: dict[str, tuple[int, float]] = {}
        self._watcher = Watcher(database)
        self._sends = SharedCommit(Committer(database).commit, database.too_slow)
        database.on_wake = self._watcher.wake

    def check(self, channel: Channel) -> None:
        for key in ("queue", "dead_letters", "collect"):
            if getattr(channel, key):
                raise Unsupported(
                    f'"{channel.name}" sets "{key}", but {self.title} keeps messages and dead letters in '
                    "tables of its own, not in queues. Remove the key."
                )

    def declare(self, channels: Sequence[Channel], *, update: bool) -> None:
        with self.database.read() as session:
            known = stored.read(session, [channel.name for channel in channels])
        for channel in channels:
            self.check(channel)
        missing = [channel.name for channel in channels if channel.name not in known]
        if missing and not self.database.create:
            raise UnknownChannel(
                f'{self.title} has no channel "{missing[0]}", and "create" is off. '
                'Run "shunter apply" once with it on.'
            )
        if missing or (
            update and self.database.create and any(each.supersedes(known[each.name]) for each in channels)
        ):
            with self.database.write() as session:
                upkeep.declare(session, channels, update)

    def stored_settings(self, channels: Sequence[Channel]) -> dict[str, Channel]:
        with self.database.read() as session:
            return stored.read(session, [channel.name for channel in channels])

    def post_notice(self, key: str, values: Mapping[Channel, str], seconds: float) -> None:
        if values:
            by_name = {channel.name: value for channel, value in values.items()}
            self.records.write(_NOTICE, key, msgspec.json.encode(by_name), seconds)
        else:
            self.records.remove(_NOTICE, key)

    def notices(self, channel: Channel) -> dict[str, str]:
        every = {key: msgspec.json.decode(record) for key, record in self.records.read(_NOTICE).items()}
        return {key: values[channel.name] for key, values in every.items() if channel.name in values}

    def describe(self, name: str, declared: Channel | None = None) -> Channel | None:
        with self.database.read() as session:
            return stored.read(session, [name]).get(name)

    def channel_names(self) -> list[str]:
        with self.database.read() as session:
            return stored.names(session)

    def send(
        self,
        channel: Channel,
        parcels: Sequence[Parcel],
        *,
        delay: float = 0.0,
        timeout: float = SEND_TIMEOUT,
    ) -> dict[int, SendError]:
        if not parcels:
            return {}
        self.database.check_free()
        send = Send(channel.name, parcels, delay, time.monotonic() + timeout)
        self._sends.submit(send)
        if send.failure is None:
            return send.errors
        if isinstance(send.failure, SendError):
            # Each caller gets an error of its own, since `send_many` writes to it.
            failure = copy(send.failure)
            failure.__cause__ = send.failure.__cause__
            return dict.fromkeys(range(len(parcels)), failure)
        raise send.failure

    def bury(self, channel: Channel, parcels: Sequence[Parcel], outcome: Dead) -> None:
        with self.database.write() as session:
            letters = [died(parcel, channel.name, outcome, session.now) for parcel in parcels]
            dead_letters.bury(session, stored.hold(session, [channel.name]).get(channel.name), letters)

    def consume(self, channel: Channel, on_ready: Callable[[], None]) -> Consumer:
        return SqlConsumer(self.database, self._watcher, channel, on_ready)

    def stats(self, channels: Sequence[Channel]) -> dict[str, Stats]:
        with self.database.read() as session:
            return reports.stats(session, [channel.name for channel in channels])

    def depth(self, channel: Channel) -> int:
        depth, good_until = self._depths.get(channel.name, (0, 0.0))
        if time.monotonic() >= good_until:
            with self.database.read() as session:
                depth = reports.depth(session, channel.name)
            if depth >= _DEEP:
                self._depths[channel.name] = depth, time.monotonic() + depth * _DEPTH_LASTS_PER_MESSAGE
        return depth

    def unfinished(self, channels: Collection[Channel]) -> bool:
        with self.database.read() as session:
            return reports.unfinished(session, [channel.name for channel in channels])

    def blocked_groups(self, channels: Collection[Channel]) -> list[reports.BlockedGroup]:
        """The FIFO groups that stand still behind a dead letter."""
        with self.database.read() as session:
            return reports.blocked_groups(session, [channel.name for channel in channels])

    def browse(self, channel: Channel, *, ready_only: bool = True) -> Iterator[Delivery]:
        return reports.browse(self.database, channel.name, ready_only)

    def sweep(self) -> int:
        with self.database.read() as session:
            names = settling.channels_with_expired(session, _SWEPT_AT_ONCE)
        swept = 0
        for name in names:
            with self.database.write() as session:
                swept += settling.expire(session, name, _SWEPT_AT_ONCE)
        return swept

    def purge(self, channel: Channel) -> int:
        return upkeep.purge(self.database, channel.name)

    def delete(self, channel: Channel) -> None:
        if self.database.exists():
            upkeep.delete(self.database, channel.name)

    def transaction(self) -> BrokerTransaction:
        from shunter.brokers.sql import transactions

        return transactions.begin(self)

    def send_within(
        self, connection: object, channel: Channel, parcels: Sequence[Parcel], delay: float
    ) -> None:
        from shunter.brokers.sql import transactions

        transactions.send_within(self, connection, channel, parcels, delay)

    def close(self) -> None:
        for close in self.on_close:
            close()
        self._watcher.close()
        self.database.close()


class SqlConsumer(Consumer):
    def __init__(
        self, database: Database, watcher: Watcher, channel: Channel, on_ready: Callable[[], None]
    ) -> None:
        self._database = database
        self._watcher = watcher
        self._channel = channel
        watcher.add(channel.name, self, on_ready)

    def receive(self, limit: int) -> list[Delivery]:
        name = self._channel.name
        found = []
        if limit > 0 and self._database.exists():
            # A power cut that undoes a claim also ends its holder.
            with self._database.write(durable=False) as session:
                found = leases.claim(session, name, limit, self._channel.lease)
        if len(found) < limit:
            if sum([len(delivery.body) for delivery in found]) > BATCH_BYTES:
                self._watcher.wake([name])
            self._watcher.watch(name)
        return found

    def settle(self, settlement: Settlement) -> list[Delivery]:
        self.refused = ()
        if not any(settlement.values()):
            return []
        name = self._channel.name
        try:
            with self._database.write() as session:
                self.refused = settling.settle(session, name, settlement)
            return []
        except settling.LeaseLost:
            with self._database.write() as session:
                held, lost = settling.still_held(session, name, settlement)
                self.refused = settling.settle(session, name, held)
            return lost

    def extend(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            self._database.extend(leases.refs_by_token(deliveries), self._channel.lease)

    def rest(self) -> None:
        """Nothing is fetched ahead."""

    def close(self) -> None:
        self._watcher.remove(self._channel.name, self)
