"""Sending. Every message of a request is read and checked before the first is sent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, defstruct
from msgspec.structs import astuple
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from uuid_utils import uuid7

from shunter.errors import (
    BrokerError,
    ChannelFull,
    InvalidMessage,
    MessageTooLarge,
    SendError,
    UnknownChannel,
    UsageError,
)
from shunter.message import Message, Parcel
from shunter.parcels import new_parcels
from shunter.sender import Sender
from shunter.web.api import cloudevents
from shunter.web.api.cloudevents import CloudEvent
from shunter.web.api.operation import Asked, Call, Failed, Problem, read_json
from shunter.web.api.shapes import Outgoing, Span, opened
from shunter.web.wording import masked

MOST = 2000
LINES = "application/x-ndjson"
EVENT = "application/cloudevents+json"
EVENTS = "application/cloudevents-batch+json"

MESSAGE_MEDIA = {
    "application/octet-stream": bytes,
    "application/json": Any,
    LINES: bytes,
    EVENT: CloudEvent,
    EVENTS: Annotated[list[CloudEvent], Meta(max_length=MOST)],
}
BATCH_MEDIA = {"application/json": Annotated[list[Outgoing], Meta(max_length=MOST)]}

_TRACING = ("traceparent", "tracestate")
_STATUS = {UnknownChannel: 404, MessageTooLarge: 413, ChannelFull: 429, BrokerError: 503, SendError: 400}
# Reads the start of an array and skips the rest, so that millions of tiny items cost no memory.
_Start: Any = defstruct("Start", [(f"at{n}", Raw, Raw()) for n in range(MOST + 1)], array_like=True)


class Labels(Asked):
    """They hold for every message of the request, and beat a message's own."""

    type: str | None = None
    group: str | None = None
    header: Annotated[tuple[str, ...], Meta(description="NAME=VALUE", examples=[["absender=portal"]])] = ()
    delay: Span | None = None
    ttl: Span | None = None
    id: Annotated[str, Meta(description="For a single message. It de-duplicates nothing.")] | None = None

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for text in self.header:
            name, equals, value = text.partition("=")
            if not equals or name in headers:
                raise UsageError(f"Give each header once, as header=NAME=VALUE, not as {text!r:.80}.")
            headers[name] = value
        return headers


class Sent(Struct):
    """Every message is durable. The ids are in the order of the request."""

    ids: list[str]


class Unconfirmed(Struct):
    """`index` counts from 0. A message whose outcome is `unknown` may or may not be in the channel."""

    index: int
    id: str
    outcome: Literal["refused", "not-sent", "unknown"]
    error: str


class NotAllSent(Problem):
    """Without these lists, nothing was sent. With them, each message is in one."""

    confirmed: Sequence[str] = ()
    unconfirmed: Sequence[Unconfirmed] = ()


async def send(call: Call, channel: str, query: Labels, content: bytes) -> Sent:
    """Send the body, unchanged, as one message.

    As application/x-ndjson, each line is a message. CloudEvents are taken in binary, structured and batched mode.
    """
    headers = call.request.headers
    content_type = headers.get("content-type", "")
    media = cloudevents.media_type(content_type)
    if media in (LINES, EVENTS):
        read = _lines if media == LINES else _events
        return await run_in_threadpool(_send_many, call, channel, query, read, content)
    message: Message | bytes = content
    if media == EVENT:
        message = cloudevents.from_structured(content, "The event")
    elif media.startswith("application/cloudevents"):
        raise HTTPException(415, f"Send CloudEvents as {EVENT}, as {EVENTS}, or in binary mode.")
    elif any(name.startswith(b"ce-") for name, _ in call.request.scope["headers"]):
        message = cloudevents.from_binary(call.request.scope["headers"], content_type, content)
    id = query.id if query.id is not None else message.id if isinstance(message, Message) else str(uuid7())
    try:
        await call.app.aio.send(
            channel,
            message,
            type=query.type,
            headers={name: headers[name] for name in _TRACING if name in headers} | query.headers(),
            group=query.group,
            delay=query.delay,
            ttl=query.ttl,
            id=id,
        )
    except SendError as error:
        raise _failure([id], {0: error}) from error
    return Sent([id])


def send_batch(call: Call, channel: str, query: Labels, content: bytes) -> Sent:
    """Send several messages, each with an id, type, headers and group of its own."""
    return _send_many(call, channel, query, _envelopes, content)


def _send_many(
    call: Call, channel: str, labels: Labels, read: Callable[[bytes], Sequence[object]], content: bytes
) -> Sent:
    if labels.id is not None:
        raise UsageError('"id" in the query is for a single message. In a batch, give each its own.')
    brokers = call.app.brokers
    parcels = _parcels(read(content), brokers.clock(), labels)
    errors: Mapping[int, SendError]
    try:
        errors = Sender(brokers).deliver(channel, parcels, labels.delay) if parcels else {}
    except SendError as error:
        errors = dict.fromkeys(range(len(parcels)), error)
    ids = [parcel.id for parcel in parcels]
    if errors:
        raise _failure(ids, errors)
    if not ids:
        brokers.channel(channel)  # A misspelt name must not look like success.
    return Sent(ids)


def _parcels(messages: Sequence[object], now: float, labels: Labels) -> list[Parcel]:
    headers, reached = labels.headers(), "The query"

    def counted() -> Iterator[object]:
        nonlocal reached
        for index, message in enumerate(messages):
            reached = f"Message {index}"
            yield message

    try:
        return new_parcels(counted(), now, labels.type, headers, labels.group, labels.ttl, delay=labels.delay)
    except InvalidMessage as error:
        raise UsageError(f"{reached} does not fit, and nothing was sent. {error}") from None


def _lines(content: bytes) -> list[bytes]:
    lines = content.rstrip(b"\r\n").split(b"\n", MOST)
    _check_count(lines)
    for number, line in enumerate(lines, 1):
        if line.strip():
            read_json(line, Raw, f"Line {number}")
    return [line.removesuffix(b"\r") for line in lines if line.strip()]


def _events(content: bytes) -> list[Message]:
    return [cloudevents.from_structured(text, f"Event {at}") for at, text in enumerate(_items(content))]


def _envelopes(content: bytes) -> list[Message]:
    places = ((text, f"Message {at}") for at, text in enumerate(_items(content)))
    return [opened(read_json(text, Outgoing, place), place) for text, place in places]


def _items(content: bytes) -> list[bytes]:
    if not content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
        raise UsageError("A batch is a JSON array, with one object for each message.")
    items = [bytes(item) for item in astuple(read_json(content, _Start, "The batch")) if item]
    _check_count(items)
    return items


def _check_count(items: list[bytes]) -> None:
    if len(items) > MOST:
        raise HTTPException(413, f"A request may hold {MOST:,} messages at most. Split it; nothing was sent.")


def _failure(ids: list[str], errors: Mapping[int, SendError]) -> Failed:
    unconfirmed = [
        Unconfirmed(at, ids[at], _outcome(errors[at]), masked(str(errors[at]))) for at in sorted(errors)
    ]
    confirmed = [id for at, id in enumerate(ids) if at not in errors]
    first = unconfirmed[0]
    if unknown := next((each for each in unconfirmed if each.outcome == "unknown"), None):
        status = 504
        text = f"The outcome is unknown. Sending the unconfirmed again may double them. {unknown.error}"
    elif confirmed:
        status = 409
        text = f"{len(confirmed):,} of {len(ids):,} were sent. Send only the unconfirmed again. {first.error}"
    else:
        status = next(code for kind, code in _STATUS.items() if isinstance(errors[first.index], kind))
        text = first.error
    return Failed(status, NotAllSent(text, confirmed, unconfirmed))


def _outcome(error: SendError) -> Literal["refused", "not-sent", "unknown"]:
    if isinstance(error, BrokerError):
        return "unknown" if error.outcome_unknown else "not-sent"
    return "refused"
