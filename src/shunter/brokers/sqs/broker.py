"""Amazon SQS behind the broker port."""

from __future__ import annotations

import atexit
import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from urllib.parse import parse_qsl, urlsplit

from shunter.brokers.admission import misfits, missing_queue
from shunter.brokers.port import SEND_TIMEOUT, Broker, Consumer, DeadQueue, Stats
from shunter.brokers.sqs import codec, erasing, sending
from shunter.brokers.sqs.api import (
    MAX_BYTES,
    MAX_HOLD,
    NO_QUEUE,
    UNTIL_THE_DEADLINE,
    Address,
    Api,
    EntryError,
    Json,
    SqsError,
)
from shunter.brokers.sqs.consumer import SqsConsumer
from shunter.brokers.sqs.dead import SqsDeadQueue
from shunter.brokers.sqs.declaring import Declaration
from shunter.brokers.sqs.notes import Notes
from shunter.brokers.sqs.notices import Notices
from shunter.brokers.sqs.poller import SHORT_WAIT
from shunter.brokers.sqs.queues import MAX_PREFIX, NAME, Counts, Queue, Queues
from shunter.config.model import Channel
from shunter.errors import ConfigError, InvalidMessage, Refused, SendError, Unsupported
from shunter.message import Parcel
from shunter.outcomes import Dead, died


class SqsBroker(Broker):
    title = "SQS"
    fixed_settings = frozenset({"fifo"})
    notice_interval = 120.0  # A renewal takes two tagging calls for each channel.

    def __init__(self, url: str, *, create: bool = True) -> None:
        region, prefix = _parse(url)
        self._api = Api(region)
        self._queues = Queues(self._api, prefix, create)
        self._notices = Notices(self._api, self._queues)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._notes: dict[Address, Notes] = {}
        self._shared: dict[Address, sending.SharedRequests] = {}
        self._consumers: list[SqsConsumer] = []

    def check(self, channel: Channel) -> None:
        if problem := _unsupported(channel):
            raise Unsupported(f'Channel "{channel.name}": {problem}')

    def declare(self, channels: Sequence[Channel], *, update: bool) -> None:
        for channel in channels:
            self.check(channel)
        for channel in channels:
            Declaration(self._api, self._queues, channel, update).run()

    def stored_settings(self, channels: Sequence[Channel]) -> dict[str, Channel]:
        return {stored.name: stored for stored in self._api.each(self._queues.stored, channels) if stored}

    def post_notice(self, key: str, values: Mapping[Channel, str], seconds: float) -> None:
        if self._queues.create:
            self._notices.post(key, values, seconds)

    def notices(self, channel: Channel) -> dict[str, str] | None:
        return self._notices.read(channel) if self._queues.create else None

    def describe(self, name: str, declared: Channel | None = None) -> Channel | None:
        return self._queues.describe(name, declared)

    def channel_names(self) -> list[str]:
        return self._queues.channel_names()

    def send(
        self,
        channel: Channel,
        parcels: Sequence[Parcel],
        *,
        delay: float = 0.0,
        timeout: float = SEND_TIMEOUT,
    ) -> dict[int, SendError]:
        if delay and channel.fifo:
            raise Unsupported(f'"{channel.name}" is FIFO, and a delay would break its order.')
        errors: dict[int, SendError] = dict(misfits(channel, parcels))
        try:
            queue = self._queues.find(self._queues.name(channel), timeout=timeout, tries=UNTIL_THE_DEADLINE)
        except SqsError as error:
            error.outcome_unknown = False  # We only asked for the queue.
            return dict.fromkeys(range(len(parcels)), error) | errors
        if queue is None:
            return dict.fromkeys(range(len(parcels)), missing_queue(channel.name))
        entries: dict[int, Json] = {}
        now, seconds = time.time(), math.ceil(delay)
        for index, parcel in enumerate(parcels):
            if index not in errors:
                try:
                    entries[index] = codec.admit(parcel, queue.fifo, queue.max_bytes, now, seconds)
                except Refused as refusal:
                    errors[index] = refusal
        for index, failure in self._send(queue, entries, timeout).items():
            errors[index] = _send_error(channel, failure)
        if not delay:
            for consumer in self._readers(channel):
                consumer.expect()
        return dict(sorted(errors.items()))

    def bury(self, channel: Channel, parcels: Sequence[Parcel], outcome: Dead) -> None:
        dead = self._queues.require_dead(channel, fresh=True)
        letters = [died(parcel, channel.name, outcome, time.time()) for parcel in parcels]
        entries = [codec.encode(letter, dead.fifo, dead.max_bytes) for letter in letters]
        for error in self._api.batch("send_message_batch", dead.address, entries).values():
            raise error

    def consume(self, channel: Channel, on_ready: Callable[[], None]) -> Consumer:
        consumer = SqsConsumer(self._api, self._queues, channel, self._notes_of, on_ready)
        with self._lock:
            if not self._consumers:
                atexit.register(self._close_at_exit)
            self._consumers = [c for c in self._consumers if not c.closed or c.poller.running] + [consumer]
        return consumer

    def stats(self, channels: Sequence[Channel]) -> dict[str, Stats]:
        found = zip(channels, self._api.each(self._stats, channels), strict=True)
        return {channel.name: stats for channel, stats in found if stats is not None}

    def depth(self, channel: Channel) -> int:
        counts = self._queues.counts(self._queues.name(channel)) or Counts()
        return counts.ready + counts.hidden

    def unfinished(self, channels: Collection[Channel]) -> bool:
        return any(map(self._unfinished, channels))

    def purge(self, channel: Channel) -> int:
        queue = self._queues.find(self._queues.name(channel), fresh=True)
        return erasing.purge(self._api, self._queues, channel, self._notes_of(queue)) if queue else 0

    def delete(self, channel: Channel) -> None:
        self._queues.delete(self._queues.made_for(channel))
        self._notes.clear()

    def dead_queue(self, channel: Channel) -> DeadQueue:
        return SqsDeadQueue(self._api, self._queues, channel)

    def close(self) -> None:
        with self._lock:
            consumers, self._consumers = self._consumers, []
            atexit.unregister(self._close_at_exit)
        for consumer in consumers:
            consumer.close()
        deadline = time.monotonic() + SHORT_WAIT + 3
        for consumer in consumers:
            consumer.poller.wait(deadline)
        for notes in list(self._notes.values()):
            notes.close()
        self._api.close()

    def _close_at_exit(self) -> None:
        """A poll that outlived the process would hide a message. A forked child has none."""
        if self._pid == os.getpid():
            self.close()

    def _send(self, queue: Queue, entries: dict[int, Json], timeout: float) -> dict[int, SqsError]:
        if len(entries) != 1 or timeout != SEND_TIMEOUT:
            return sending.send(self._api, queue, entries, timeout)
        ((index, entry),) = entries.items()
        shared = self._shared.get(queue.address) or self._shared.setdefault(
            queue.address, sending.SharedRequests(self._api, queue, timeout)
        )
        error = shared.send(entry)
        return {index: error} if error else {}

    def _stats(self, channel: Channel) -> Stats | None:
        if not (counts := self._queues.counts(self._queues.name(channel))):
            return None
        dead = self._queues.counts(self._queues.dead_name(channel)) or Counts()
        notes = self._notes_of(self._queues.require(channel))
        if counts.hidden and channel.fifo:
            notes.refresh()
        retrying = min(len(notes.waiting()), counts.hidden)
        return Stats(counts.ready, counts.hidden - retrying, counts.delayed + retrying, dead.total)

    def _unfinished(self, channel: Channel) -> bool:
        counted_at = time.time()  # Reading the tags may take longer than a backoff.
        if not (counts := self._queues.counts(self._queues.name(channel))):
            return False
        notes = self._notes_of(self._queues.require(channel))
        if (counts.delayed or (counts.hidden and channel.fifo)) and not notes.refresh():
            return True
        parked = sum(not note.awaited for note in notes.waiting())
        if counts.hidden > parked or notes.backing_off(counts.delayed, counted_at):
            return True
        if counts.ready and counts.hidden and channel.fifo:
            # They may all stand behind parked heads. Only a poll can tell.
            return any(consumer.fetching() for consumer in self._readers(channel))
        return counts.ready > 0

    def _readers(self, channel: Channel) -> list[SqsConsumer]:
        return [c for c in self._consumers if c.channel.name == channel.name and not c.closed]

    def _notes_of(self, queue: Queue) -> Notes:
        with self._lock:
            if queue.address not in self._notes:
                self._notes[queue.address] = Notes(self._queues.tags, queue.address)
            return self._notes[queue.address]


def _parse(url: str) -> tuple[str | None, str]:
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    prefix = options.pop("prefix", "")
    if options or parts.path.strip("/") or not re.fullmatch(r"([a-z0-9]+(-[a-z0-9]+)*)?", parts.netloc):
        raise ConfigError(
            "An SQS URL is sqs://REGION or sqs://REGION?prefix=TEXT, as in sqs://eu-central-1. "
            "Credentials and another endpoint come from the usual AWS settings, such as AWS_ENDPOINT_URL."
        )
    if not re.fullmatch(rf"[\w-]{{0,{MAX_PREFIX}}}", prefix, re.ASCII):
        raise ConfigError(
            f'An SQS "prefix" is at most {MAX_PREFIX} letters, digits, hyphens and underscores.'
        )
    return parts.netloc or None, prefix


def _unsupported(channel: Channel) -> str | None:
    if channel.fifo and channel.on_exhausted == "block":
        return 'SQS cannot hold a group behind a dead letter. Say "on_exhausted: dead", or use a SQL broker.'
    if channel.max_length is not None:
        return 'SQS cannot limit the length of a queue. Remove "max_length", or use another broker.'
    if channel.lease > MAX_HOLD - 1:
        return 'SQS holds a message for less than 12 hours. Lower "lease".'
    if channel.max_size > MAX_BYTES:
        return 'SQS takes no message over 1 MiB. Lower "max_size", or use another broker.'
    for key, name in ("queue", channel.queue), ("dead_letters", channel.dead_letters):
        if name and not NAME.fullmatch(name):
            return f'"{key}" must be an ARN, or a name of up to 80 letters, digits, hyphens and underscores.'
    if channel.queue and channel.queue.endswith(".fifo") != channel.fifo:
        return 'an SQS queue is FIFO if its name ends in ".fifo". Make "fifo" agree with "queue".'
    if channel.queue and channel.queue == channel.dead_letters:
        return 'its dead letters need a queue of their own. Change "dead_letters".'
    return None


def _send_error(channel: Channel, error: SqsError) -> SendError:
    if error.code == NO_QUEUE:
        return missing_queue(channel.name)
    if isinstance(error, EntryError) and error.code.startswith("Invalid"):
        return InvalidMessage(str(error))
    return error
