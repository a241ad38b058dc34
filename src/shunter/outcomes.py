"""What a stage decides for a message, and what each decision does to the message's record.

Outcomes are hashable, so a batch is settled as a few groups and not message by message.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from shunter.errors import Reason
from shunter.message import DeadLetter, Delivery, Failure, Hop, Parcel, as_line

MAX_CAUSE = 200
MAX_ERROR = 500
MAX_DETAIL = 16_000
MAX_FAILURES = 30
RETRY_NOTE = "retry, no attempt spent"


class Ack(Struct, frozen=True, cache_hash=True):
    """The message is done with."""


class Committed(Ack, frozen=True, cache_hash=True):
    """The handler's own transaction has acknowledged it, so no broker is given this outcome."""


class Forward(Struct, frozen=True, cache_hash=True):
    """Put one copy into each channel of `to`, with `hop` added to its trail, then acknowledge."""

    to: tuple[str, ...]
    hop: str = ""


class Requeue(Struct, frozen=True, cache_hash=True):
    """Deliver the message again in `after` seconds. On a FIFO channel it stays the head of its group."""

    after: float = 0.0
    error: str | None = None  # Set if an attempt was spent.
    lost: int | None = None  # The new count of lost leases, if it changes.
    awaited: bool = True  # Whether `run --until-idle` waits for it.
    remaining: tuple[str, ...] | None = None
    note: str | None = None  # Joins the message's failures like `error`, but spends no attempt.

    @property
    def follows_a_start(self) -> bool:
        """Only a handler that has started spends an attempt or changes the count of lost leases."""
        return self.error is not None or self.lost is not None


class Outage(Requeue, frozen=True, cache_hash=True):
    """A dependency of the handler is down. To a broker this is a `Requeue`, and to the brake a signal."""

    cause: str = ""
    declared: bool = False  # The handler raised `Unavailable`.
    pause: float = 0.0  # How long it asked the channel to wait.


class Dead(Struct, frozen=True, cache_hash=True):
    """Make a dead letter. `cause` is one short line that like failures share, for grouping them."""

    reason: Reason
    cause: str
    detail: str
    error: str | None = None  # Set if an attempt was spent.
    remaining: tuple[str, ...] | None = None


Outcome: TypeAlias = Ack | Forward | Requeue | Dead
Settlement: TypeAlias = dict[Outcome, list[Delivery]]

ACK = Ack()
COMMITTED = Committed()
RELEASE = Requeue()


def add(settlement: Settlement, outcome: Outcome, deliveries: Sequence[Delivery]) -> None:
    if deliveries:
        settlement.setdefault(outcome, []).extend(deliveries)


def is_refusal(outcome: Outcome) -> bool:
    """Whether no rule or handler took the message, or its body did not fit."""
    return isinstance(outcome, Dead) and outcome.reason in ("no-route", "ambiguous", "no-receiver", "invalid")


def unknown_outcome(outcome: NoReturn) -> NoReturn:
    """End each match on outcomes with this, so that mypy names the matches that a new kind is missing from."""
    raise TypeError(f"{outcome!r} is no outcome that can be carried out here.")


def storable(text: str, limit: int) -> str:
    """Text that every broker can keep: no NUL or lone surrogate, and cut in the middle if long."""
    if len(text) > limit:
        keep = (limit - 40) // 2
        text = f"{text[:keep]} [{len(text) - 2 * keep:,} characters cut] {text[-keep:]}"
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def with_failure(message: Parcel, error: str | None, now: float, started_in: str | None = None) -> str:
    """The message's `failures` with one more. The first and the latest are kept."""
    if error is None:
        return message.failures
    lines = [line + "\n" for line in message.failures.split("\n") if line]
    if not error.startswith(RETRY_NOTE):  # Such notes only tell for how long a message has been put off.
        lines = [line for line in lines if f'"error":"{RETRY_NOTE}' not in line]
    lines.append(as_line(Failure(now, message.attempt, storable(error, MAX_ERROR), started_in)))
    del lines[1 : -(MAX_FAILURES - 1)]
    return "".join(lines)


def _without_repeat(message: Parcel, note: str | None) -> Parcel:
    """Of a run of notes that agree up to the colon, only the first and the latest are kept."""
    if note is None or message.failures.count("\n") < 2:
        return message
    *others, latest = message.errors
    if {kind_of(each.error) for each in (others[-1], latest)} != {kind_of(note)}:
        return message
    return replace(message, failures="".join(map(as_line, others)))


def kind_of(failure: str) -> str:
    return failure.partition(": ")[0]


def requeued(delivery: Delivery, outcome: Requeue, now: float) -> Delivery:
    """The delivery as its next receiver must see it."""
    text, started_in = outcome.error or outcome.note, None
    # Where no attempt is spent, only the last failure can tell the next receiver that the ttl has ended.
    if delivery.expires_at is not None and outcome.error is None and delivery.attempt == 1:
        if outcome.follows_a_start and (delivery.lost or not delivery.started):
            text = text or "a handler started on it, and gave it back"
        started_in = delivery.channel if outcome.follows_a_start or delivery.started else None
    return replace(
        delivery,
        attempt=delivery.attempt + (outcome.error is not None),
        failures=with_failure(_without_repeat(delivery, outcome.note), text, now, started_in),
        lost=delivery.lost if outcome.lost is None else outcome.lost,
        remaining=delivery.remaining if outcome.remaining is None else outcome.remaining,
    )


def forwarded(message: Parcel, hop: str) -> Parcel:
    """The copy that enters the next channel."""
    return replace(message, attempt=1, trail=message.trail + hop, remaining=())


def owed(message: Parcel, channel: str) -> Forward:
    """What is left of a forward out of `channel` that did not reach all its destinations."""
    if destinations := message.remaining[:-1]:
        with suppress(msgspec.DecodeError, RecursionError):  # Anyone can write to a queue.
            return Forward(destinations, as_line(msgspec.json.decode(message.remaining[-1], type=Hop)))
    return Forward(message.remaining, as_line(Hop(channel, "(resumed)", (), "")))


def died(message: Parcel, channel: str, outcome: Dead, now: float) -> DeadLetter:
    """The dead letter to keep. Whoever stores it gives it a `ref`."""
    letter = DeadLetter(*astuple(message)[: len(Parcel.__struct_fields__)])
    return replace(
        letter,
        failures=with_failure(message, outcome.error, now),
        remaining=message.remaining if outcome.remaining is None else outcome.remaining,
        channel=channel,
        reason=outcome.reason,
        cause=storable(outcome.cause, MAX_CAUSE),
        detail=storable(outcome.detail, MAX_DETAIL),
        attempts=message.attempt - (outcome.error is None),
        died_at=now,
    )
