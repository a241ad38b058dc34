"""The brokers that one configuration names, opened on demand, and which channel lives on which."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

from msgspec.structs import replace

from shunter import django_support
from shunter.brokers import forks  # noqa: F401  It must be listening before the first fork.
from shunter.brokers.admission import misfits, unknown_channel
from shunter.brokers.port import Broker, Stats
from shunter.config import ownership
from shunter.config.model import Channel, Config
from shunter.errors import BrokerError, ConfigError, Unsupported, UsageError
from shunter.message import Message

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker

_POSTGRES = ("sql.postgres", "PostgresBroker", "psycopg", "postgres")
_RABBITMQ = ("rabbitmq", "RabbitBroker", "pika", "rabbitmq")
# By URL scheme: our module and class, the driver that it needs, and the extra that installs the driver.
_ADAPTERS = {
    "sqlite": ("sql.sqlite", "SqliteBroker", "sqlite3", ""),
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "amqp": _RABBITMQ,
    "amqps": _RABBITMQ,
    "sqs": ("sqs", "SqsBroker", "boto3", "sqs"),
}

_NOTICES_PER_LOOK = 10  # Stored settings are read again after so many of a broker's `notice_interval`.

# A forked child must neither use nor close its parent's connections, and collecting them would close them.
_inherited: list[object] = []


def is_sql(url: str) -> bool:
    return url.startswith(("sqlite:", "postgres"))


def open_broker(url: str, create: bool) -> Broker:
    scheme = url.partition("://")[0]
    if scheme not in _ADAPTERS:
        raise ConfigError(
            "A broker's URL starts with sqlite:///, postgresql://, amqp://, amqps:// or sqs://."
        )
    module, name, driver, extra = _ADAPTERS[scheme]
    if find_spec(driver) is None:
        raise ConfigError(f'{scheme}:// needs the {driver} package. Run: pip install "shunter[{extra}]"')
    return cast(Broker, getattr(import_module(f"shunter.brokers.{module}"), name)(url, create=create))


def _refuse_unless_meant() -> None:
    """Django gives its tests a database and a mailbox of their own, so people expect no less of a broker."""
    if not getattr(import_module("django.conf").settings, "SHUNTER_TESTS_USE_BROKER", False):
        raise UsageError(
            "Django's tests are running, and this would reach the real broker. Open a "
            "shunter.testing.Rehearsal(app) in setUp, or use pytest's rehearse(app). "
            "If the broker is meant for tests, set SHUNTER_TESTS_USE_BROKER = True in the settings."
        )


class Census(NamedTuple):
    stats: dict[str, Stats]
    missing: list[str]  # The channels that RabbitMQ or SQS has no queue for.
    outages: list[tuple[str, BrokerError]]  # What could not be counted, and why.


class _Stored(NamedTuple):
    settings: Channel | None
    good_until: float


class Brokers:
    def __init__(
        self,
        config: Config,
        clock: Callable[[], float] = time.time,
        opener: Callable[[str, bool], Broker] = open_broker,
    ) -> None:
        self.config = config
        self.clock = clock
        self._opener = opener
        self._pid = os.getpid()
        self._open: dict[str, Broker] = {}
        self._sendable: dict[str, Channel] = {}
        self._stored: dict[str, _Stored] = {}
        self._removed: dict[str, Channel] = {}
        self._in_use: list[Broker] = []
        self._close_when_free: set[Broker] = set()

    @property
    def default(self) -> Broker:
        return self._at(self.config.broker)

    @property
    def store(self) -> SqlBroker | None:
        """The SQL database that holds what RabbitMQ and SQS have no place for."""
        url = self.config.store or self.config.broker
        return cast("SqlBroker", self._at(url)) if is_sql(url) else None

    def require_store(self, purpose: str) -> SqlBroker:
        if (store := self.store) is None:
            raise Unsupported(
                f"{self.default.title} has no place for {purpose}. "
                'Name a SQL database under "store" in the rules file.'
            )
        return store

    def url_of(self, channel: Channel) -> str:
        return self.config.broker if channel.broker is None else self.config.brokers[channel.broker]

    def of(self, channel: Channel) -> Broker:
        return self._at(self.url_of(channel))

    def by_broker(self, channels: Iterable[Channel]) -> dict[Broker, list[Channel]]:
        grouped: dict[Broker, list[Channel]] = {}
        for channel in channels:
            grouped.setdefault(self.of(channel), []).append(channel)
        return grouped

    def adopt(self, config: Config) -> None:
        """Go by this configuration from now on."""
        self._removed |= {
            name: it for name, it in self.config.channels.items() if name not in config.channels
        }
        self.config = config
        self._sendable.clear()

    def located(self, name: str) -> Channel:
        """Enough of a channel to tell its broker, without I/O. Copies may be on their way to one that was removed."""
        return self.config.channels.get(name) or self._removed.get(name) or Channel(name)

    def declared(self, name: str, config: Config | None = None) -> Channel:
        """The channel as the rules file declares it or, failing that, as the default broker knows it."""
        channels = (config or self.config).channels
        channel = channels.get(name) or self._describe(name)
        if channel is None:
            raise unknown_channel(name, [*channels, *self.default.channel_names()])
        return channel

    def channel(self, name: str) -> Channel:
        """The channel with the settings that are in force."""
        channel = self.declared(name)
        return self.in_force([channel])[0] if name in self.config.channels else channel

    def in_force(self, channels: Sequence[Channel]) -> list[Channel]:
        """These declared channels, with the shared settings that their brokers held a short while ago."""
        now, known = time.monotonic(), {each.name: self._stored.get(each.name) for each in channels}
        stored = {name: each.settings for name, each in known.items() if each and now < each.good_until}
        for broker, its in self.by_broker(each for each in channels if each.name not in stored).items():
            found = broker.stored_settings(its)
            for channel in its:
                stored[channel.name] = found.get(channel.name)
                self.remember(channel, stored[channel.name])
        return [ownership.in_force(channel, stored[channel.name]) for channel in channels]

    def last_stored(self, name: str) -> Channel | None:
        """All that the broker held for the channel when `in_force` last looked."""
        return known.settings if (known := self._stored.get(name)) else None

    def admitting(self, channel: Channel, messages: Sequence[Message]) -> Channel:
        """The settings to hold these messages to. None is refused under settings that have since changed."""
        if misfits(channel, messages) and misfits(channel := self.in_force([channel])[0], messages):
            self.forget(channel.name)
            return self.in_force([channel])[0]
        return channel

    def remember(self, channel: Channel, stored: Channel | None) -> None:
        lasts = _NOTICES_PER_LOOK * self.of(channel).notice_interval
        self._stored[channel.name] = _Stored(stored, time.monotonic() + lasts)

    def channels(self) -> list[Channel]:
        declared = self.config.channels
        others = (self._describe(name) for name in self.default.channel_names() if name not in declared)
        return [*declared.values(), *filter(None, others)]

    def watches(self, name: str) -> bool:
        """Apps with stores of their own can share RabbitMQ or SQS, and there each minds what it declares."""
        declared = self.config.channels
        return name in declared or not declared or is_sql(self.config.broker)

    def check(self) -> None:
        """Refuse the settings that a channel's broker cannot honour. It connects to none."""
        for channel in self.config.channels.values():
            try:
                broker = self.of(channel)
            except ConfigError:  # Where rules are only checked, the driver or the real URL may be absent.
                continue
            broker.check(channel)

    def sendable(self, name: str) -> Channel:
        """The channel with the settings in force, created if only the rules file has it."""
        if (known := self._sendable.get(name)) is None:
            self.forget(name)
            channel = self.channel(name)
            broker = self.of(channel)
            if (described := broker.describe(name, channel)) is None:
                self._create_missing(broker)
                channel = self.channel(name)  # Another process may have been quicker.
            known = self._sendable[name] = ownership.in_force(channel, described)
        return known

    def forget(self, *names: str) -> None:
        """Look these channels up afresh at their next use, since they may have changed."""
        for name in names:
            self._sendable.pop(name, None)
            self._stored.pop(name, None)

    def _create_missing(self, broker: Broker) -> None:
        self.check()
        declared = self.by_broker(self.config.channels.values()).get(broker, [])
        stored = broker.stored_settings(declared)
        broker.declare(
            [stored.get(each.name) or ownership.created(each, self.config) for each in declared], update=False
        )
        self.forget(*self.config.channels)

    def stats(self) -> dict[str, Stats]:
        census = self.census()
        if census.outages:
            raise census.outages[0][1]
        return census.stats

    def census(self) -> Census:
        """Count whatever can be counted."""
        from shunter.brokers.sql.store import dead_counts

        found = Census({}, [], [])
        channels, down = list(self.config.channels.values()), dict[Broker, BrokerError]()
        try:
            channels = self.channels()
        except BrokerError as error:
            down[self.default] = error
        counts: dict[str, Stats] = {}
        grouped: dict[Broker, list[Channel]] = {self.default: [], **self.by_broker(channels)}
        for broker, its_channels in grouped.items():
            try:
                if its_channels and broker not in down:
                    counts |= broker.stats(self.in_force(its_channels))
            except BrokerError as error:
                down[broker] = error
            if broker in down:
                names = ", ".join(f'"{channel.name}"' for channel in its_channels)
                found.outages.append((names or f"the channels on {broker.title}", down[broker]))
        channels = [channel for channel in channels if self.of(channel) not in down]
        found.stats.update({channel.name: counts.get(channel.name, Stats()) for channel in channels})
        native = [channel.name for channel in channels if not is_sql(self.url_of(channel))]
        found.missing.extend(name for name in native if name not in counts)
        if native and (store := self.store):
            try:
                collected = dead_counts(store)
            except BrokerError as error:
                found.outages.append(("the dead letters in the store", error))
            else:
                for name in native:
                    stats = found.stats[name]
                    found.stats[name] = replace(stats, dead=stats.dead + collected.get(name, 0))
        return found

    def close(self) -> None:
        if self._pid != os.getpid():
            self._leave_parent()
        closing, self._open = self._open, {}
        self._sendable.clear()
        self._stored.clear()
        for broker in closing.values():
            if broker in self._in_use:
                self._close_when_free.add(broker)
            else:
                broker.close()

    @contextmanager
    def kept_open(self, broker: Broker) -> Iterator[None]:
        """Put off the closing of a broker that holds leases for a handler which outlives its worker."""
        self._in_use.append(broker)
        try:
            yield
        finally:
            self._in_use.remove(broker)
            if broker in self._close_when_free and broker not in self._in_use:
                self._close_when_free.discard(broker)
                broker.close()

    def _describe(self, name: str) -> Channel | None:
        # Whoever declared it may have known this broker under a name that our configuration lacks.
        channel = self.default.describe(name)
        return channel and replace(channel, broker=None)

    def _at(self, url: str) -> Broker:
        if django_support.under_test() and self._opener is open_broker:
            _refuse_unless_meant()
        if self._pid != os.getpid():
            self._leave_parent()
        # Opening connects nothing, so the loser of a race here can simply be dropped.
        return self._open.get(url) or self._open.setdefault(url, self._opener(url, self.config.create))

    def _leave_parent(self) -> None:
        _inherited.append(self._open)
        self._open, self._pid = {}, os.getpid()
