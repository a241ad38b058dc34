"""A hold on a dead-letter queue, whether we filled it or SQS did."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property

from shunter.brokers import wire
from shunter.brokers.port import BATCH_BYTES, DeadQueue, LettersOutOfReach
from shunter.brokers.sqs import codec
from shunter.brokers.sqs.api import NO_QUEUE, WAITS, Api, Json, SqsError
from shunter.brokers.sqs.queues import Queue, Queues
from shunter.config.model import Channel
from shunter.message import DeadLetter

HOLD = 120  # Renewed at each call. After a crash, the letters are hidden for this long.


class SqsDeadQueue(DeadQueue):
    def __init__(self, api: Api, queues: Queues, channel: Channel) -> None:
        self._api = api
        self._queues = queues
        self._channel = channel
        self._queue = queues.dead(channel)
        self.created_by_us = self._queue is None or queues.owner(self._queue) is not None
        self._handles: dict[int | str, str] = {}
        self._seen: set[str] = set()
        self._sources: dict[str, str] = {}
        self._counted: int | None = None  # How many there were before we removed any.
        self._renewed = time.monotonic()

    def take(self, limit: int) -> list[DeadLetter]:
        """An empty poll proves nothing, so the letters end only when the queue's count agrees."""
        if (queue := self._queue) is None:
            self._require_no_channel()
            return []
        self._renew()
        shut = queue.fifo and bool(self._handles)  # SQS gives no more of a group while we hold some of it.
        for wait in WAITS[:2] if shut else WAITS:
            if (letters := self._gather(queue, limit, wait)) or (unseen := self._unseen(queue)) <= 0:
                return letters
        if shut:
            why = (
                "SQS shows no more of a FIFO group while some of it is being looked at. A redrive without "
                'filters reaches them all. To see them all, name a "store", and give a channel this queue as '
                'its "dead_letters", with "collect: true".'
            )
        else:
            why = (
                "Another reader may hold them, or did until it was killed, and SQS's count can lag. "
                "Try again in two minutes."
            )
        raise LettersOutOfReach(f'This is incomplete: about {unseen:,} more are in "{queue.name}". {why}')

    def remove(self, letters: Sequence[DeadLetter]) -> None:
        if (queue := self._queue) is None:
            return
        if self._counted is None:
            self._counted = self._count(queue)
        refs = [letter.ref for letter in letters if letter.ref in self._handles]
        errors = self._api.delete(queue.address, [self._handles[ref] for ref in refs])
        for index, ref in enumerate(refs):
            if index not in errors:
                del self._handles[ref]
        for error in errors.values():
            raise error
        self._renew()

    def close(self) -> None:
        self._hide(0)
        self._handles.clear()

    def _gather(self, queue: Queue, limit: int, wait: int) -> list[DeadLetter]:
        letters: list[DeadLetter] = []
        weight = 0
        while len(letters) < limit and weight < BATCH_BYTES:
            if not (messages := self._receive(queue, limit - len(letters), 0 if letters else wait)):
                break
            for message in messages:
                self._handles[ref := message["MessageId"]] = message["ReceiptHandle"]
                if ref not in self._seen:
                    self._seen.add(ref)
                    letters.append(self._letter(message))
                    weight += len(message["Body"])
        return sorted(letters, key=lambda letter: letter.died_at)

    def _unseen(self, queue: Queue) -> int:
        """The count may still include what we have removed, so the earlier one bounds it."""
        count = self._count(queue)
        return min(count - len(self._handles), max(count, self._counted or 0) - len(self._seen))

    def _count(self, queue: Queue) -> int:
        counts = self._queues.counts_of(queue)
        return counts.total if counts else 0

    def _require_no_channel(self) -> None:
        """A channel's dead-letter queue is made before it, so one that is not found may be hidden from us."""
        if self._queues.find(self._queues.name(self._channel), fresh=True):
            raise LettersOutOfReach(
                f'SQS does not show the dead-letter queue "{self._queues.dead_name(self._channel)}". '
                'Allow sqs:GetQueueUrl on it or, if it does not exist, run "shunter apply".'
            )

    def _receive(self, queue: Queue, count: int, wait: int) -> list[Json]:
        try:
            return self._api.receive(queue.address, count, wait, HOLD)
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
        if self._queue:
            self._api.hide(self._queue.address, [(handle, seconds) for handle in self._handles.values()])

    def _letter(self, message: Json) -> DeadLetter:
        delivery, _ = codec.decode(self._channel, message)
        death = wire.read_death(codec.read_headers(message)[0])
        if death is None:
            source = message["Attributes"].get("DeadLetterQueueSourceArn") or self._only_source
            cause = "moved here by SQS" if source else "no reason recorded"
            detail = "SQS keeps no reason, and no time of death: this is when the message was sent."
            death = wire.Death(self._channel_of(source), "failed", cause, detail, 0, codec.sent_at(message))
        return wire.dead_letter(delivery, death, message["MessageId"])

    def _channel_of(self, source: str | None) -> str:
        if source is None:
            return self._channel.name
        if source not in self._sources:
            own = self._queues.find(self._queues.name(self._channel))
            is_own = own is not None and own.arn == source
            self._sources[source] = self._channel.name if is_own else self._queues.channel_name(source)
        return self._sources[source]

    @cached_property
    def _only_source(self) -> str | None:
        """The ARN of the queue whose redrive policy names this one, if there is just one."""
        assert self._queue is not None
        try:
            reply = self._api.call(
                "list_dead_letter_source_queues", QueueUrl=self._queue.address, MaxResults=2
            )
        except SqsError as error:
            if error.denied:
                return None
            raise
        urls = reply.get("queueUrls", ())
        if len(urls) != 1:
            return None
        # A source is always in the region and the account of its dead-letter queue.
        return f"{self._queue.arn.rpartition(':')[0]}:{urls[0].rpartition('/')[2]}"
