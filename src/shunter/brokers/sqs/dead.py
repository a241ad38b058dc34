"""A hold on a dead-letter queue, whether we filled it or SQS did."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property

from shunter.brokers import wire
from shunter.brokers.port import BATCH_BYTES, DeadQueue
from shunter.brokers.sqs import codec
from shunter.brokers.sqs.api import NO_QUEUE, Address, Api, Json, SqsError
from shunter.brokers.sqs.queues import Queues
from shunter.config.model import Channel
from shunter.message import DeadLetter

HOLD = 120  # Renewed at each call. After a crash, the letters are hidden for this long.


class SqsDeadQueue(DeadQueue):
    def __init__(self, api: Api, queues: Queues, channel: Channel) -> None:
        self._api = api
        self._queues = queues
        self._channel = channel
        queue = queues.dead(channel)
        self._url = queue.address if queue else Address("")
        self.created_by_us = queue is None or queues.owner(queue) is not None
        self._handles: dict[int | str, str] = {}
        self._seen: set[str] = set()
        self._sources: dict[str, str] = {}
        self._renewed = time.monotonic()

    def take(self, limit: int) -> list[DeadLetter]:
        self._renew()
        letters: list[DeadLetter] = []
        weight = 0
        while self._url.url and len(letters) < limit and weight < BATCH_BYTES:
            # Only a long poll that comes back empty shows that there are no more.
            if not (messages := self._receive(limit - len(letters), wait=0 if letters else 1)):
                break
            for message in messages:
                self._handles[ref := message["MessageId"]] = message["ReceiptHandle"]
                if ref not in self._seen:
                    self._seen.add(ref)
                    letters.append(self._letter(message))
                    weight += len(message["Body"])
        return sorted(letters, key=lambda letter: letter.died_at)

    def remove(self, letters: Sequence[DeadLetter]) -> None:
        refs = [letter.ref for letter in letters if letter.ref in self._handles]
        errors = self._api.delete(self._url, [self._handles[ref] for ref in refs])
        for index, ref in enumerate(refs):
            if index not in errors:
                del self._handles[ref]
        for error in errors.values():
            raise error
        self._renew()

    def close(self) -> None:
        self._hide(0)
        self._handles.clear()

    def _receive(self, count: int, wait: int) -> list[Json]:
        try:
            return self._api.receive(self._url, count, wait, HOLD)
        except SqsError as error:
            if error.code == NO_QUEUE:
                return []
            raise

    def _renew(self) -> None:
        if time.monotonic() - self._renewed > HOLD / 4:
            self._renewed = time.monotonic()
            self._hide(HOLD)

    def _hide(self, seconds: int) -> None:
        """A letter that this fails for comes back by itself."""
        self._api.hide(self._url, [(handle, seconds) for handle in self._handles.values()])

    def _letter(self, message: Json) -> DeadLetter:
        delivery, _ = codec.decode(self._channel, message)
        death = wire.read_death(codec.read_headers(message)[0])
        if death is None:
            arn = message["Attributes"].get("DeadLetterQueueSourceArn", "")
            source = arn.rpartition(":")[2] or self._only_source
            cause = "moved here by SQS" if source else "no reason recorded"
            detail = "SQS keeps no reason, and no time of death: this is when the message was sent."
            death = wire.Death(self._channel_of(source), "failed", cause, detail, 0, codec.sent_at(message))
        return wire.dead_letter(delivery, death, message["MessageId"])

    def _channel_of(self, source: str | None) -> str:
        if source is None or source == self._queues.name(self._channel).rpartition(":")[2]:
            return self._channel.name
        if source not in self._sources:
            self._sources[source] = self._queues.channel_name(source)
        return self._sources[source]

    @cached_property
    def _only_source(self) -> str | None:
        """The queue whose redrive policy names this one, if there is just one."""
        try:
            reply = self._api.call("list_dead_letter_source_queues", QueueUrl=self._url, MaxResults=2)
        except SqsError as error:
            if error.denied:
                return None
            raise
        urls = reply.get("queueUrls", ())
        return str(urls[0]).rpartition("/")[2] if len(urls) == 1 else None
