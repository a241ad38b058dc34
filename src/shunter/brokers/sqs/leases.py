"""Messages in our hands, and the requests that keep, return or end them.

Invariants:

- A message is deleted only once its copy, if it gets one, has been confirmed.
- A receipt handle is no fence, so we use none after its lease has run out by our own clock.
- Whatever we return on purpose is replaced by a fresh copy or, where it must keep its place, noted.
  So only a lost lease leaves a receive unexplained. That adds one to `lost`, however many receives
  there were, and is recorded before the message is handed out again.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace

from shunter.brokers import wire
from shunter.brokers.sqs import codec
from shunter.brokers.sqs.api import MAX_HOLD, NO_QUEUE, Api, Json, SqsError
from shunter.brokers.sqs.notes import Note, Notes
from shunter.brokers.sqs.queues import Queue, Queues
from shunter.config.model import Channel
from shunter.errors import BrokerError, MessageTooLarge
from shunter.message import Delivery, Failure, as_line
from shunter.outcomes import MAX_FAILURES, Dead, Requeue, died, requeued

log = logging.getLogger("shunter.sqs")

_GONE = ("ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue", NO_QUEUE)


class Lease:
    def __init__(self, channel: Channel, message: Json, received: float, seconds: int) -> None:
        system = message["Attributes"]
        self.message = message
        self.id: str = message["MessageId"]
        self.handle: str = message["ReceiptHandle"]
        self.group: str | None = system.get("MessageGroupId")
        self.receives = int(system["ApproximateReceiveCount"])
        self.first_received = int(system["ApproximateFirstReceiveTimestamp"]) / 1000
        self.received = received
        self.overran = False
        self.expires = received + seconds
        self.delivery, state = codec.decode(channel, message)
        self.entered = state.entered or codec.sent_at(message)
        self.due = min(state.due or 0.0, wire.LAST_TIME)
        self.followers: list[Lease] = []  # The rest of its FIFO group that came with it.
        self.remarks: tuple[Failure, ...] = ()  # See `Note.remarks`.
        self.copied = False
        self.settled = False

    @property
    def left(self) -> float:
        return self.expires - time.monotonic()

    @property
    def held(self) -> bool:
        return not self.settled and self.left > 0

    def at_most(self, seconds: float) -> int:
        return max(0, min(math.ceil(seconds), int(self.received + MAX_HOLD - time.monotonic())))

    def hand_out(self) -> Delivery:
        return replace(self.delivery, token=self)


Returns: TypeAlias = Sequence[tuple[Lease, Requeue]]


class Leases:
    def __init__(self, api: Api, queues: Queues, channel: Channel, queue: Queue, notes: Notes) -> None:
        self._api = api
        self._queues = queues
        self._channel = channel
        self._queue = queue
        self._notes = notes

    def screen(self, heads: list[Lease]) -> list[Lease]:
        """Those to hand out, with their true counts. The others are not due, or need a fresh copy."""
        now = time.time()
        # While the tags cannot be read, another process may have explained a receive, so none is blamed.
        informed = not any(lease.receives > 1 for lease in heads) or self._notes.refresh()
        returns: list[tuple[Lease, Requeue]] = []
        suspects: dict[str, Lease] = {}
        for lease in heads:
            if note := self._notes.get(lease.id):
                _recall(lease, note)
                lost = lease.receives > note.receives
            else:  # A lease takes time to run out, so an earlier return was somebody's release.
                lost = lease.receives > 1 and now - lease.first_received >= self._channel.lease
            if lease.due > now:
                awaited = bool(note and note.awaited)
                returns.append((lease, Requeue(lease.due - now, awaited=awaited)))
            elif lost and informed and (note or self._queue.fifo):
                suspects[lease.id] = lease
            elif lost and not (note or self._queue.fifo):
                returns.append((lease, Requeue(lost=lease.delivery.lost + 1)))
        self._count_lost(suspects, now)
        try:
            self.requeue(returns)
        except BrokerError as error:  # The rest of the batch is as good as before.
            log.warning("%d messages will return only when their leases end. %s", len(returns), error)
        returned = {lease for lease, _ in returns}
        return [lease for lease in heads if lease not in returned]

    def extend(self, leases: Sequence[Lease], seconds: int) -> None:
        leases = [lease for lease in leases if lease.held and lease.at_most(seconds) > lease.left]
        self._hide([(lease, lease.at_most(seconds)) for lease in leases])

    def remove(self, leases: Sequence[Lease]) -> None:
        errors = self._api.delete(self._queue.address, [lease.handle for lease in leases])
        for index, lease in enumerate(leases):
            lease.settled = index not in errors
        self._notes.forget(lease.id for lease in leases if lease.settled)
        _judge(leases, errors)

    def requeue(self, returns: Returns) -> None:
        now = time.time()
        in_place = returns if self._queue.fifo else self._copy_back(returns, now)
        self.remove([lease for lease, _ in returns if lease.copied])
        self._leave(in_place, now)

    def copy_to_dead(self, deaths: Sequence[tuple[Lease, Dead]]) -> None:
        for fresh in False, True:  # Once more if the dead-letter queue has been deleted under us.
            if not (deaths := [(lease, outcome) for lease, outcome in deaths if not lease.copied]):
                return
            dead = self._queues.require_dead(self._channel, fresh=fresh)
            entries = [self._dead_entry(lease, outcome, dead) for lease, outcome in deaths]
            errors = self._api.batch("send_message_batch", dead.address, entries)
            for index, (lease, _) in enumerate(deaths):
                lease.copied = index not in errors
            for error in errors.values():
                if fresh or error.code != NO_QUEUE:
                    raise error

    def _dead_entry(self, lease: Lease, outcome: Dead, dead: Queue) -> Json:
        letter = died(lease.delivery, self._channel.name, outcome, time.time())
        try:
            return codec.encode(letter, dead.fifo, dead.max_bytes)
        except MessageTooLarge:
            return codec.verbatim(lease.message, dead.fifo)

    def _count_lost(self, suspects: dict[str, Lease], now: float) -> None:
        counted = {
            id: replace(lease.delivery, lost=lease.delivery.lost + 1) for id, lease in suspects.items()
        }
        notes = {id: _note(lease, counted[id], lease.receives, now) for id, lease in suspects.items()}
        shared = self._notes.write(notes)
        for id, lease in suspects.items():
            # Without a tag, another process may have had its turn and been unable to say so.
            lease.delivery = counted[id] if id in shared else replace(counted[id], lost=1)

    def _copy_back(self, returns: Returns, now: float) -> Returns:
        """Send a copy of each to the back of the queue. Return those that can have none."""
        copies, entries, in_place = [], [], []
        for lease, outcome in returns:
            if lease.copied:
                continue
            copy, delay = requeued(lease.delivery, outcome, now), math.ceil(outcome.after)
            try:
                limit = self._queue.max_bytes
                entry = codec.encode(copy, False, limit, entered=lease.entered, lost=copy.lost, delay=delay)
            except MessageTooLarge:
                in_place.append((lease, outcome))
            else:
                copies.append((lease, outcome))
                entries.append({"DelaySeconds": 0, **entry})  # Not an adopted queue's own delay.
        if backoff := max((math.ceil(outcome.after) for _, outcome in copies if outcome.awaited), default=0):
            self._notes.back_off(now + backoff, share=not self._channel.queue)
        errors = self._api.batch("send_message_batch", self._queue.address, entries)
        if backoff:  # It begins only now, and writing the tag may have taken long.
            self._notes.back_off(time.time() + backoff, share=False)
        for index, (lease, _) in enumerate(copies):
            lease.copied = index not in errors
        for index, error in errors.items():
            if error.passing or error.outcome_unknown:
                raise error
            in_place.append(copies[index])
        return in_place

    def _leave(self, returns: Returns, now: float) -> None:
        """Let them come back by themselves. A hidden head keeps its group shut for its followers."""
        followers = [follower for lease, _ in returns for follower in lease.followers if follower.held]
        notes = {lease.id: _note(lease, lease.delivery, lease.receives + 1, now) for lease in followers}
        for lease, outcome in returns:
            after = requeued(lease.delivery, outcome, now)
            note = _note(lease, after, lease.receives + 1, now + outcome.after)
            if outcome.note and not outcome.error:
                note = note.with_remark(after.errors[-1])
            notes[lease.id] = replace(note, awaited=outcome.awaited)
        self._notes.write(notes)
        hidden = [(lease, lease.at_most(outcome.after)) for lease, outcome in returns]
        self._hide(hidden + [(lease, 0) for lease in followers], settle=True)

    def _hide(self, hidden: Sequence[tuple[Lease, int]], *, settle: bool = False) -> None:
        started = time.monotonic()
        errors = self._api.hide(self._queue.address, [(lease.handle, seconds) for lease, seconds in hidden])
        for index, (lease, seconds) in enumerate(hidden):
            if index not in errors:
                lease.expires = started + seconds
                lease.settled |= settle
        _judge([lease for lease, _ in hidden], errors)


def _note(lease: Lease, delivery: Delivery, receives: int, due: float) -> Note:
    counts = receives, delivery.attempt, delivery.lost
    return Note(*counts, due, True, lease.remarks, delivery.failures, delivery.remaining)


def _recall(lease: Lease, note: Note) -> None:
    lease.due, lease.remarks = note.due, note.remarks
    lease.delivery = replace(lease.delivery, attempt=note.attempt, lost=note.lost)
    if note.failures is not None:
        lease.delivery = replace(lease.delivery, failures=note.failures, remaining=note.remaining)
    if note.remarks:
        # Those that another process made are news here. A tag keeps their time to the millisecond.
        by_time = {round(each.at, 3): each for each in (*note.remarks, *lease.delivery.errors)}
        failures = sorted(by_time.values(), key=lambda failure: failure.at)
        del failures[1 : -(MAX_FAILURES - 1)]
        lease.delivery = replace(lease.delivery, failures="".join(map(as_line, failures)))


def _judge(leases: Sequence[Lease], errors: dict[int, SqsError]) -> None:
    """A handle that SQS no longer knows is a lost lease. Any other error is the broker's."""
    trouble = None
    for index, error in errors.items():
        if error.code.endswith(_GONE):
            leases[index].expires = 0.0
        else:
            trouble = error
    if trouble:
        raise trouble
