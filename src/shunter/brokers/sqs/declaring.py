"""Creating a channel's queues, checking those that exist, and storing its settings in their tags."""

from __future__ import annotations

import logging
import time
from functools import cache

from msgspec.structs import replace

from shunter.brokers.sqs import erasing
from shunter.brokers.sqs.api import MAX_BYTES, Api, SqsError
from shunter.brokers.sqs.queues import RETENTION, Queue, Queues
from shunter.brokers.sqs.tags import Label
from shunter.config.model import Channel
from shunter.errors import ConfigError, Unsupported

log = logging.getLogger("shunter.sqs")


class Declaration:
    """One channel's `declare`. It looks at each queue once, because tagging calls are scarce."""

    def __init__(self, api: Api, queues: Queues, channel: Channel, update: bool) -> None:
        self._api = api
        self._queues = queues
        self._channel = replace(channel, broker=None)
        self._update = update
        self._find = cache(lambda name: queues.find(name, fresh=True))
        self._label = cache(lambda queue: queues.tags.label(queue.address))

    def run(self) -> None:
        queues, channel = self._queues, self._channel
        name, labelled = queues.name(channel), self._labelled()
        stored = next((label.channel for queue, label in labelled if queues.is_current(queue, label)), None)
        settings = channel if stored is None or (self._update and channel.supersedes(stored)) else stored
        queue = like = self._find(name)
        if queue is None:
            if channel.queue or not queues.create:
                raise self._absent(name)
            if self._update and settings.fifo != channel.fifo:
                return  # Somebody else's newer settings stand.
            for other, old in labelled:
                if old.role == "channel":
                    like, gone = other, self._remove(replace(old.channel, queue=None, fifo=other.fifo))
                    labelled = [each for each in labelled if each[0].name not in gone]
        elif not channel.queue and (label := self._label(queue)) and label.role != "channel":
            kept = "dead letters" if label.role == "dead" else "settings"
            raise ConfigError(
                f'"{channel.name}" would share a queue with the {kept} of "{label.channel.name}". '
                "Give it another name."
            )
        dead = self._dead_queue(queue, like, settings)
        if queue is None:  # This comes late, so that no sender finds a channel without its dead letters.
            queues.make(name, Label("channel", settings), like)
        elif self._update:
            self._check_redrive_policy(queue)
        if queues.create:
            for keeper, label in labelled:
                if self._update and label.channel != settings:
                    queues.tags.write(keeper.address, Label(label.role, settings).tags())
            if all(label.role == "channel" for _, label in labelled):
                self._make_side_queue(dead, settings)

    def _labelled(self) -> list[tuple[Queue, Label]]:
        """Return every queue that carries this channel's settings, also from before it adopted another."""
        found = filter(None, map(self._find, self._queues.places(self._channel)))
        labels = ((queue, self._label(queue)) for queue in found)
        return [
            (queue, label) for queue, label in labels if label and label.channel.name == self._channel.name
        ]

    def _dead_queue(self, queue: Queue | None, like: Queue | None, settings: Channel) -> Queue:
        channel, name = self._channel, self._queues.dead_name(self._channel)
        if (dead := self._find(name)) is None:
            if not self._queues.create or name.startswith("arn:"):
                raise self._absent(name)
            dead = self._queues.make(name, Label("dead", settings), like)
        elif (label := self._label(dead)) and label.role == "channel":
            raise ConfigError(
                f'The dead letters of "{channel.name}" would go into the channel "{label.channel.name}". '
                'Name another queue in "dead_letters".'
            )
        elif self._update and like and like.encryption and not dead.encryption:
            self._encrypt(dead, like, ours=label is not None)
        if dead.max_bytes < (needed := queue.max_bytes if queue else MAX_BYTES):
            raise Unsupported(
                f'The queue "{dead.name}" takes smaller messages than "{channel.name}", so it could not '
                f"keep every dead letter. Raise its MaximumMessageSize to {needed}."
            )
        for found in queue, dead:
            if self._update and found and found.retention < RETENTION:
                log.warning(
                    'SQS deletes the messages of "%s" after %g hours. Raise its MessageRetentionPeriod to %d.',
                    found.name,
                    found.retention / 3600,
                    RETENTION,
                )
        return dead

    def _encrypt(self, dead: Queue, like: Queue, *, ours: bool) -> None:
        """A queue may have been given its key after we made the queue for its dead letters."""
        cure = f'Give it the KmsMasterKeyId of "{like.name}".'
        if ours and self._queues.create:
            try:
                attributes = self._queues.encryption_like(like)
                self._api.call("set_queue_attributes", QueueUrl=dead.address, Attributes=attributes)
                return
            except (SqsError, Unsupported) as error:
                cure = str(error)
        log.warning(
            'The dead letters in "%s" are not under the KMS key of their channel. %s', dead.name, cure
        )

    def _check_redrive_policy(self, queue: Queue) -> None:
        """On a standard queue each retry is a new copy, whose receives SQS counts afresh."""
        attempts, receives = self._channel.max_attempts, queue.max_receives
        if queue.fifo and receives and (attempts is None or receives < attempts):
            log.warning(
                'SQS moves a message out of "%s" after %d receives, before its attempts are spent. '
                "Raise the maxReceiveCount of its redrive policy.",
                queue.name,
                receives,
            )

    def _make_side_queue(self, dead: Queue, settings: Channel) -> None:
        """A channel with no dead-letter queue under its own name gets an empty queue, just for the tags."""
        *others, name = self._queues.places(self._channel)
        if (dead.name in others and not self._find(dead.name)) or self._find(name):
            return  # The first was made just now, and the second would be somebody else's.
        try:
            self._queues.make(name, Label("settings", settings))
        except SqsError as error:
            if not error.denied:
                raise
            log.warning('Other processes cannot learn all about "%s". %s', settings.name, error)

    def _remove(self, old: Channel) -> set[str]:
        """A queue cannot become FIFO or cease to be, so it is deleted. Return the names that are gone."""
        self._require_empty(old)
        if not self._update:
            raise ConfigError(f'"{old.name}" is declared with another "fifo". Run "shunter apply".')
        still_needed = self._queues.dead_name(self._channel), self._queues.places(old)[-1]
        doomed = [queue for queue in self._queues.made_for(old) if queue.name not in still_needed]
        with erasing.closed_to_senders(self._api, doomed) as deadline:
            self._require_empty(old)
            if time.monotonic() > deadline:
                raise SqsError(f'Replacing "{old.name}" took too long to be safe. Run "shunter apply" again.')
            self._queues.delete(doomed)
        return {queue.name for queue in doomed}

    def _require_empty(self, old: Channel) -> None:
        if self._holds_any(self._queues.name(old)) or self._holds_any(self._queues.dead_name(old)):
            raise ConfigError(
                f'"fifo" cannot change while "{old.name}" holds messages or dead letters. '
                "Stop its senders, and empty it first."
            )

    def _holds_any(self, name: str) -> bool:
        """The counts lag, so a zero is confirmed by a look."""
        queue, counts = self._queues.find(name), self._queues.counts(name)
        return bool(queue and counts and (counts.total or self._api.receive(queue.address, 1, 1, 0)))

    def _absent(self, name: str) -> ConfigError:
        adopted = name == self._channel.queue
        why = '"queue" adopts only one that exists' if adopted else "Shunter may not create it"
        return ConfigError(
            f'The SQS queue "{name}" of "{self._channel.name}" does not exist, and {why}. '
            "Create it, or check its name, the region, the account and the permission sqs:GetQueueUrl."
        )
