"""Our record of a message as `shunter-*` headers, for brokers that have only a body and headers.

This is a stored format. Fields may be added, and readers pass over those they do not know; a change
of meaning takes a new header name. Anyone can write to a queue, so a record that cannot be read
counts as none, and the message is then as new.
"""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from shunter.config.model import Channel
from shunter.durations import LONGEST
from shunter.errors import Reason
from shunter.message import (
    NO_HEADERS,
    RESERVED_HEADER_PREFIX,
    DeadLetter,
    Delivery,
    Failure,
    Headers,
    Hop,
    Parcel,
    as_line,
)
from shunter.outcomes import storable

ID = "shunter-id"  # This and the next are for adapters to set where the broker has no native place.
TYPE = "shunter-type"
GROUP = "shunter-group"
STATE = "shunter-state"
DEATH = "shunter-death"

LAST_TIME = 253_402_214_400  # The end of the year 9999, where `datetime` ends.
_BRIEF = 120
_Time = Annotated[float, Meta(ge=0, le=LAST_TIME)]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class State(Struct, frozen=True, omit_defaults=True, gc=False):
    sent: _Time | None = None
    entered: _Time | None = None  # When it came into this channel, whose `ttl` runs from then.
    due: _Time | None = None  # The end of a delay that is longer than the broker's longest.
    attempt: _Count = 1
    lost: _Count = 0
    properties: str | None = None
    ttl: Annotated[float, Meta(ge=0, le=LONGEST)] | None = None
    deadline: _Time | None = None
    trail: str = ""
    failures: str = ""
    redrives: _Count = 0
    remaining: tuple[str, ...] = ()


class Death(Struct, frozen=True):
    channel: str
    reason: Reason
    cause: str
    detail: str
    attempts: _Count
    at: _Time


_NEW = State()
_encode = msgspec.json.Encoder().encode
_decode_state = msgspec.json.Decoder(State).decode
_decode_hops = msgspec.json.Decoder(Hop).decode_lines
_decode_failures = msgspec.json.Decoder(Failure).decode_lines
_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)


def record(parcel: Parcel, entered: float | None, lost: int = 0, due: float | None = None) -> dict[str, str]:
    """Our headers for a message or a dead letter, to be sent beside the user's."""
    state = State(
        parcel.timestamp,
        entered,
        due,
        parcel.attempt,
        lost,
        parcel.properties,
        parcel.ttl,
        parcel.deadline,
        parcel.trail,
        parcel.failures,
        parcel.redrives,
        parcel.remaining,
    )
    headers = {STATE: _encode(state).decode()}
    if parcel.group is not None:
        headers[GROUP] = parcel.group
    if isinstance(parcel, DeadLetter):
        death = Death(
            parcel.channel, parcel.reason, parcel.cause, parcel.detail, parcel.attempts, parcel.died_at
        )
        headers[DEATH] = _encode(death).decode()
    return headers


def shortened(parcel: Parcel) -> Parcel | None:
    """The parcel with less of our own error text, to make it fit. None if there is no more to cut."""
    failures = [line + "\n" for line in parcel.failures.split("\n") if line]
    if isinstance(parcel, DeadLetter) and len(parcel.detail) > max(400, len(parcel.failures)):
        return replace(parcel, detail=storable(parcel.detail, len(parcel.detail) // 2))
    if not failures:
        return None
    # Workers read the time and the start of a failure, so each is cut short before any is left out.
    if any(len(failure.error) > _BRIEF for failure in parcel.errors):
        return replace(parcel, failures="".join(as_line(brief(failure)) for failure in parcel.errors))
    half = len(failures) // 2
    return replace(parcel, failures="".join(failures[:1] + failures[half + 1 :]) if half else "")


def brief(failure: Failure) -> Failure:
    return replace(failure, error=failure.error[:_BRIEF])


def read_state(headers: dict[str, str]) -> State:
    try:
        state = _decode_state(headers[STATE])
        if state.trail:
            _decode_hops(state.trail)
        if state.failures and not all(0 <= each.at <= LAST_TIME for each in _decode_failures(state.failures)):
            return _NEW
    except (KeyError, *_UNREADABLE):
        return _NEW
    return state


def delivery(
    channel: Channel,
    body: bytes,
    headers: dict[str, str],
    state: State,
    id: str,
    type: str | None,
    timestamp: float,
    properties: str | None = None,
    token: Any = None,
    returns: int = 0,
    ref: int | None = None,
) -> Delivery:
    """A message as it came off a queue.

    `id`, `type`, `timestamp` and `properties` are the broker's own, and count where we recorded none.
    `returns` is how often the broker has taken this copy back from a reader that did not settle it.
    """
    theirs = {name: value for name, value in headers.items() if not name.startswith(RESERVED_HEADER_PREFIX)}
    expires_at = state.deadline
    if channel.ttl is not None:
        ends = (timestamp if state.entered is None else state.entered) + channel.ttl
        expires_at = ends if expires_at is None else min(expires_at, ends)
    return Delivery(
        headers.get(ID) or id,
        body,
        headers.get(TYPE, type),
        Headers(theirs) if theirs else NO_HEADERS,
        headers.get(GROUP),
        timestamp if state.sent is None else state.sent,
        state.attempt,
        state.properties or properties,
        state.ttl,
        state.deadline,
        state.trail,
        state.failures,
        state.redrives,
        state.remaining,
        channel.name,
        ref or id,
        token,
        state.lost + returns,
        expires_at,
    )


def read_death(headers: dict[str, str]) -> Death | None:
    """How the message died, if it was we who buried it."""
    try:
        return msgspec.json.decode(headers[DEATH], type=Death)
    except (KeyError, *_UNREADABLE):
        return None


def dead_letter(message: Parcel, death: Death, ref: str) -> DeadLetter:
    fields = astuple(message)[: len(Parcel.__struct_fields__)]
    return replace(
        DeadLetter(*fields),
        channel=death.channel,
        ref=ref,
        reason=death.reason,
        cause=death.cause,
        detail=death.detail,
        attempts=death.attempts,
        died_at=death.at,
    )
