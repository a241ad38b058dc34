"""Where a channel's dead letters lie, even if the channel itself is no more."""

from __future__ import annotations

from typing import cast

from msgspec.structs import replace

from shunter.brokers.admission import unknown_channel
from shunter.brokers.registry import Brokers, is_sql
from shunter.brokers.sql.broker import SqlBroker
from shunter.brokers.sql.store import dead_counts
from shunter.config.model import Channel
from shunter.deadletters.collector import catch_up
from shunter.deadletters.home import Home
from shunter.deadletters.in_queue import Queue
from shunter.deadletters.in_table import Table
from shunter.deadletters.selection import Selection
from shunter.errors import BrokerError, UnknownChannel
from shunter.outcomes import storable


def sql_brokers(brokers: Brokers) -> list[SqlBroker]:
    """Every SQL database of this configuration, once."""
    places = [Channel("", broker=name) for name in (None, *brokers.config.brokers)]
    found = [cast(SqlBroker, brokers.of(place)) for place in places if is_sql(brokers.url_of(place))]
    distinct: dict[str | None, SqlBroker] = {}
    for broker in filter(None, (*found, brokers.store)):
        if broker.database.exists():
            distinct.setdefault(broker.database.identity, broker)  # Two URLs may name one database.
    return list(distinct.values())


def queue_channels(brokers: Brokers) -> list[Channel]:
    """Those on RabbitMQ and SQS."""
    return brokers.in_force([each for each in brokers.channels() if not is_sql(brokers.url_of(each))])


def locate(brokers: Brokers, name: str) -> Channel | None:
    """The channel, on whichever broker has it. Creates nothing."""
    if name in brokers.config.channels:
        return brokers.channel(name)
    for broker in (None, *brokers.config.brokers):
        if found := brokers.of(Channel(name, broker=broker)).describe(name):
            return replace(found, broker=broker)
    return None


def homes(brokers: Brokers, name: str, notes: list[str]) -> list[Home]:
    """Where the channel's dead letters are, the older ones first. What is in the way goes into `notes`."""
    if storable(name, 1000) != name:
        raise unknown_channel(storable(name, 100))
    channel, queues, outage = brokers.config.channels.get(name), [], None
    try:
        declared, channel = channel, locate(brokers, name)
        if declared and channel and declared.dead_letters not in (None, channel.dead_letters):
            notes.append(
                f'The queue "{declared.dead_letters}" was not read, as "{name}" has not been given it '
                'for its "dead_letters" yet. Run "shunter apply".'
            )
        source = _with_dead_queue(brokers, name, channel)
        if source and (source.dead_letters == name or not catch_up(brokers, source)):
            queues.append(Queue(brokers, source, notes))
    except BrokerError as error:
        if brokers.store is None or (channel and is_sql(brokers.url_of(channel))):
            raise
        source, outage = None, error
        notes.append(f'Dead letters of "{name}" that are not in the store yet are missing here. {error}')
    tables = [
        Table(brokers, each, name, fifo=bool(channel and channel.fifo)) for each in sql_brokers(brokers)
    ]
    tables = [table for table in tables if table.search(Selection()).last_ref()]
    if not (channel or source or tables or outage or _knows_channels(brokers)):
        raise UnknownChannel(
            f'{brokers.default.title} has no queue "{name}". Check the name, and what the URL says after the host.'
        )
    if not (channel or source or tables):
        raise outage or unknown_channel(name, [*brokers.config.channels, *brokers.default.channel_names()])
    return [*tables, *queues]


def _knows_channels(brokers: Brokers) -> bool:
    return is_sql(brokers.url_of(Channel(""))) or bool(
        brokers.config.channels or brokers.default.channel_names()
    )


def blind_spot(brokers: Brokers, name: str | None) -> str | None:
    """Why finding no dead letters under this name, or under none, may not mean that there are none."""
    if _knows_channels(brokers):
        return None
    looked = (
        f'Only the queue "{name}" itself was read.' if name else "No queue was read, as none is Shunter's."
    )
    return f'{looked} Name the queue that holds the dead letters, as in "shunter dead list orders-dlq".'


def _with_dead_queue(brokers: Brokers, name: str, channel: Channel | None) -> Channel | None:
    """The channel to ask RabbitMQ or SQS for the dead-letter queue of, if there is one."""
    if is_sql(brokers.url_of(channel or Channel(name))):
        return None
    if channel is None:
        orphan = brokers.default.describe(f"{name}-dead")
        return orphan and Channel(name, fifo=orphan.fifo, on_exhausted="dead")
    if name in brokers.config.channels or name in brokers.of(channel).channel_names():
        return channel
    # A queue that is no channel of ours is taken to be a dead-letter queue itself.
    return Channel(name, broker=channel.broker, dead_letters=name)


def channels_with_dead_letters(brokers: Brokers) -> list[str]:
    names = {name for broker in sql_brokers(brokers) for name in dead_counts(broker)}
    for broker, channels in brokers.by_broker(queue_channels(brokers)).items():
        names.update(name for name, stats in broker.stats(channels).items() if stats.dead)
    return sorted(names)
