"""Move dead letters from a broker's queue, where they cannot be searched, into the store."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from shunter.brokers.port import Broker, DeadQueue, LettersOutOfReach
from shunter.brokers.registry import Brokers
from shunter.brokers.sql.broker import SqlBroker
from shunter.brokers.sql.store import mending
from shunter.config.model import Channel
from shunter.deadletters.turns import turn
from shunter.message import DeadLetter
from shunter.outcomes import MAX_CAUSE, MAX_DETAIL, storable

_BATCH = 500
_MAX_NAME = 1000
_EAGER = 10.0  # For so long after a find, every call looks.

# For each channel that has had nothing to collect: since when, and when it is next looked at.
_quiet: WeakKeyDictionary[Broker, dict[str, tuple[float, float]]] = WeakKeyDictionary()


def collect(brokers: Brokers, channel: Channel) -> int:
    """Collect one batch, and return its size. A kill may store it twice, but never loses it.

    SQS bills each look, so the longer a channel has had nothing, the more calls return without one.
    No reader waits for that, since each calls `catch_up`.
    """
    store, broker, now = brokers.store, brokers.of(channel), time.monotonic()
    quiet = _quiet.setdefault(broker, {})
    since, due = quiet.get(channel.name, (now, now))
    if store is None or now < due:
        return 0
    if _queued(brokers, channel):
        with closing(broker.dead_queue(channel)) as queue, suppress(LettersOutOfReach):
            if _may_collect(queue, channel) and (count := _collect(store, queue, channel)):
                quiet.pop(channel.name, None)
                return count
    quiet[channel.name] = since, now + min(now - since - _EAGER, broker.notice_interval)
    return 0


def catch_up(brokers: Brokers, channel: Channel) -> bool:
    """Collect all that has died so far. False if the channel's dead letters have to stay in their queue."""
    store = brokers.store
    # A channel that the rules file lacks may be another app's, which would never look in this store.
    if store is None or channel.name not in brokers.config.channels:
        return False
    with closing(brokers.of(channel).dead_queue(channel)) as queue:
        if not _may_collect(queue, channel):
            return False
        owed = _queued(brokers, channel)
        # SQS's count lags, so look in any case, unless that would be all that the store is set up for.
        if owed or store.database.exists():
            while owed >= 0 and (count := _collect(store, queue, channel)):
                owed -= count
    return True


def _queued(brokers: Brokers, channel: Channel) -> int:
    stats = brokers.of(channel).stats([channel]).get(channel.name)
    return _BATCH if stats is None else stats.dead  # A channel that is gone has no counts.


def _may_collect(queue: DeadQueue, channel: Channel) -> bool:
    return queue.created_by_us or channel.collect


def _collect(store: SqlBroker, queue: DeadQueue, channel: Channel) -> int:
    # Two collectors at once would shuffle a FIFO channel's letters, and hide some from a command.
    with turn(store.records, f'collecting the dead letters of "{channel.name}"'):
        if letters := queue.take(_BATCH):
            mending.add(store.database, [_storable(letter) for letter in letters])
            queue.remove(letters)
        return len(letters)


def _storable(letter: DeadLetter) -> DeadLetter:
    """Anyone can write to a queue, and one odd letter must not stop the collector for ever."""
    return replace(
        letter,
        id=storable(letter.id, _MAX_NAME),
        channel=storable(letter.channel, _MAX_NAME),
        cause=storable(letter.cause, MAX_CAUSE),
        detail=storable(letter.detail, MAX_DETAIL),
    )
