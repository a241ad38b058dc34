"""Parcels to and from plain AMQP messages. No I/O."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import msgspec
import pika
from msgspec.structs import replace
from uuid_utils import uuid7

from shunter.brokers import wire
from shunter.brokers.rabbitmq import foreign
from shunter.config.model import Channel
from shunter.durations import seconds
from shunter.errors import InvalidMessage, MessageTooLarge, Refused
from shunter.message import RESERVED_HEADER_PREFIX, DeadLetter, Delivery, Parcel

REF = "shunter-ref"
PACKED = "shunter-packed"  # The body starts with this many bytes of headers, as JSON.
ESCAPE = "shunter-header-"
COUNTERS = ("x-delivery-count", "x-acquired-count")
# The broker writes these. Sent again, `x-death` can make it take a retry for a cycle and drop it.
_STAMPS = frozenset(
    [*COUNTERS, "x-death"]
    + [f"x-{end}-death-{part}" for end in ("first", "last") for part in ("queue", "reason", "exchange")]
)
_ROUTING = frozenset(["CC", "BCC"])  # The broker would read them as more destinations.
_SPECIAL = _STAMPS | _ROUTING
_STAMP_ROOM = 3000
_STOP_ROOM = 900  # For the `x-death` entry of each further wait queue.
_PERSISTENT = 2
_refs = count(1)


class Wait(NamedTuple):
    """How long a message stays in its first wait queue, and the headers that lead it through the others."""

    seconds: float
    route: dict[str, str]


NO_WAIT = Wait(0.0, {})


class Outgoing(pika.BasicProperties):
    """A message whose properties are encoded once, off the I/O thread, so that their size is known."""

    def __init__(self, properties: pika.BasicProperties, body: bytes) -> None:
        self.message_id = properties.message_id
        self.encoded = b"".join(properties.encode())
        self.body = body

    def encode(self) -> list[bytes]:
        return [self.encoded]


def encode(
    parcel: Parcel,
    frame_max: int,
    entered: float | None,
    wait: Wait = NO_WAIT,
    lost: int = 0,
    due: float | None = None,
    fifo: bool = False,
) -> Outgoing:
    """Properties that pass one frame would close the connection, so such a message is refused.

    The user's part may take three quarters, which leaves room for errors, routes and a redrive.
    """
    room = frame_max - _STAMP_ROOM
    shorter: Parcel | None = parcel
    originals = foreign.kept(parcel.properties) if parcel.properties else None
    if originals and fifo and "priority" in originals[0]:
        originals = originals[0] | {"priority": None}, originals[1]  # On 4.x it would overtake.
    elif originals:
        shorter = replace(parcel, properties=None)  # They go back to their native places.
    while shorter is not None:
        ours = wire.record(shorter, entered, lost, due)
        if isinstance(parcel, DeadLetter):
            ours[REF] = str(uuid7())
        try:
            message = Outgoing(_properties(parcel, ours, originals, wait), parcel.body)
        except foreign.UNENCODABLE as error:
            raise InvalidMessage(
                "RabbitMQ cannot carry this message's headers. A name must be text of at most 255 bytes."
            ) from error
        size = len(message.encoded)
        if size <= room * 3 // 4:
            return message
        if size - sum(len(value.encode()) for value in ours.values()) > room * 3 // 4:
            if not isinstance(parcel, DeadLetter):
                break
        elif size <= room - _STOP_ROOM * len(wait.route):
            return message
        shorter = wire.shortened(shorter)
    raise MessageTooLarge(
        f"The headers have {size:,} bytes, and RabbitMQ takes {room * 3 // 4:,}. Move some into the body."
    )


def encode_anyhow(
    parcel: Parcel,
    frame_max: int,
    entered: float | None,
    wait: Wait = NO_WAIT,
    lost: int = 0,
    due: float | None = None,
) -> Outgoing:
    """For a retry or a dead letter, which has nowhere else to go. What does not fit moves into the body."""
    with suppress(Refused):
        return encode(parcel, frame_max, entered, wait, lost, due)
    headers = {**parcel.headers, **wire.record(parcel, entered, lost, due), wire.ID: parcel.id}
    if parcel.type is not None:
        headers[wire.TYPE] = parcel.type
    packed = msgspec.json.encode(headers)
    bare = Parcel(str(uuid7()), b"", timestamp=parcel.timestamp)
    return Outgoing(_properties(bare, {PACKED: str(len(packed))}, None, wait), packed + parcel.body)


def _properties(
    parcel: Parcel,
    ours: dict[str, str],
    originals: tuple[dict[Any, Any], dict[Any, Any]] | None,
    wait: Wait,
) -> pika.BasicProperties:
    headers: dict[Any, Any] = {**parcel.headers, **ours}
    properties = pika.BasicProperties(None, None, headers, _PERSISTENT)
    properties.timestamp = int(parcel.timestamp)
    if len(parcel.id.encode()) <= 255:
        properties.message_id = parcel.id
    else:
        headers[wire.ID] = parcel.id
    if parcel.type is None or len(parcel.type.encode()) <= 255:
        properties.type = parcel.type
    else:
        headers[wire.TYPE] = parcel.type
    if wait.seconds:
        properties.expiration = str(int(wait.seconds * 1000) + 1)
        headers.update(wait.route)
    if originals:
        _restore(properties, headers, parcel, *originals)
    if not _SPECIAL.isdisjoint(headers):
        properties.headers = _escaped(headers, _SPECIAL)
    return properties


def _restore(
    properties: pika.BasicProperties,
    headers: dict[Any, Any],
    parcel: Parcel,
    native: dict[Any, Any],
    odd_headers: dict[Any, Any],
) -> None:
    """Put back the originals, except where somebody has since corrected the text."""
    texts = {"message_id": parcel.id, "type": parcel.type}
    for name, value in native.items():
        if name in foreign.CARRIED or name == "timestamp" or texts.get(name) == foreign.as_name(value):
            setattr(properties, name, value)
    for name, value in odd_headers.items():
        if parcel.headers.get(text_name := foreign.as_name(name)) == foreign.as_text(value):
            del headers[text_name]
            headers[name] = value


def _escaped(headers: dict[Any, Any], names: frozenset[str]) -> dict[Any, Any]:
    return {ESCAPE + name if name in names else name: value for name, value in headers.items()}


def copy(properties: pika.BasicProperties, body: bytes) -> Outgoing:
    """Somebody else's message, as nearly unchanged as it can safely be published."""
    headers = {name: value for name, value in (properties.headers or {}).items() if name not in COUNTERS}
    changes: dict[str, Any] = {"headers": _escaped(headers, _ROUTING), "user_id": None}
    return Outgoing(pika.BasicProperties(**vars(properties) | changes), body)


def returns(method: Any, properties: pika.BasicProperties) -> int | None:
    """How often the broker took this message back. None if it did, but does not count, as classic queues."""
    if not method.redelivered:
        return 0
    counted = (properties.headers or {}).get(COUNTERS[0])
    return min(int(counted), 2**30) if isinstance(counted, int) and counted > 0 else None


def fingerprint(properties: pika.BasicProperties, body: bytes) -> str:
    """The same at each delivery of one message."""
    headers = [item for item in (properties.headers or {}).items() if item[0] not in COUNTERS]
    fields = (
        sorted(map(repr, headers)),
        properties.message_id,
        properties.correlation_id,
        properties.timestamp,
    )
    return hashlib.sha256(repr(fields).encode() + body).hexdigest()[:20]


def read_headers(
    properties: pika.BasicProperties, body: bytes
) -> tuple[dict[str, str], dict[Any, Any], bytes]:
    """The headers as text, the originals of those that were not, and the user's body."""
    texts: dict[str, str] = {}
    odd: dict[Any, Any] = {}
    for name, value in (properties.headers or {}).items():
        if name in _STAMPS:
            continue
        if type(name) is str and name.startswith(ESCAPE) and name[len(ESCAPE) :] in _SPECIAL:
            name = name[len(ESCAPE) :]
        if type(name) is str and type(value) is str and "\0" not in name:
            texts[name] = value
            odd.pop(name, None)  # It may have come escaped as well, and the later one wins.
        else:
            texts[text_name := foreign.as_name(name)] = foreign.as_text(value)
            if not text_name.startswith(RESERVED_HEADER_PREFIX):
                odd[name] = value
    if PACKED in texts:
        with suppress(ValueError, RecursionError, msgspec.MsgspecError):
            size = int(texts[PACKED])
            return msgspec.json.decode(body[:size], type=dict[str, str]), {}, body[size:]
    return texts, odd, body


def decode(
    channel: Channel, properties: pika.BasicProperties, body: bytes, now: float, token: Any, returned: int
) -> tuple[Delivery, wire.State]:
    """Never fails, whoever sent the message."""
    headers, odd_headers, body = read_headers(properties, body)
    state = wire.read_state(headers)
    odd: dict[str, Any] = {}
    id, kind, timestamp = properties.message_id, properties.type, properties.timestamp
    if not id:
        id = str(uuid7())
    elif isinstance(id, bytes) or "\0" in id:
        odd["message_id"], id = id, foreign.as_name(id)
    if kind is not None and (isinstance(kind, bytes) or "\0" in kind):
        odd["type"], kind = kind, foreign.as_name(kind)
    if timestamp and timestamp > wire.LAST_TIME:  # Node's clients tend to send milliseconds.
        odd["timestamp"], timestamp = timestamp, timestamp // 1000
    sent = float(timestamp) if timestamp and timestamp <= wire.LAST_TIME else now
    originals = None
    if odd or odd_headers or foreign.carried(properties) != foreign.NONE_CARRIED:
        originals = foreign.keep(properties, odd, odd_headers)
    if properties.expiration and state.deadline is None:
        with suppress(ValueError):
            ttl = seconds(int(properties.expiration) / 1000)
            state = replace(state, ttl=ttl or None, deadline=now + ttl if ttl else None)
    delivery = wire.delivery(
        channel, body, headers, state, id, kind, sent, originals, token, returned, next(_refs)
    )
    return delivery, state
