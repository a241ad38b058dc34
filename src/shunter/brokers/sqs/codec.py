"""Our messages as SQS messages, and back. A body and headers stay plain wherever SQS allows it."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import time
import uuid
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from shunter.brokers import wire
from shunter.brokers.sqs.api import MAX_DELAY, Json, size
from shunter.config.model import Channel
from shunter.errors import MessageTooLarge
from shunter.message import RESERVED_HEADER_PREFIX, DeadLetter, Delivery, Parcel

BODY = "shunter-body"  # "base64" or "empty", if the body is not text that SQS takes.
PACKED = "shunter-packed"  # A JSON object of the headers that cannot be attributes.
MAX_ATTRIBUTES = 10
RESERVE = 16 * 1024  # Left free at `send`, for the trail, the failures and the reason of a death.

_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]").search
_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}\Z)[\w-]+(\.[\w-]+)*", re.ASCII | re.IGNORECASE).fullmatch
_DATA_TYPE = re.compile(r"(String|Number|Binary)(\.[!-~]{1,249})?").fullmatch
_GROUP_ID = re.compile(r"[!-~]{1,128}").fullmatch


class _Native(Struct, omit_defaults=True):
    """What another sender set that is neither body nor header. It travels in `Parcel.properties`."""

    sqs_types: dict[str, str] = {}
    sqs_trace: str | None = None


def encode(
    parcel: Parcel, fifo: bool, limit: int, *, entered: float | None = None, lost: int = 0, delay: int = 0
) -> Json:
    """A batch entry of at most `limit` bytes. Only our own error text is ever cut to get there."""
    due = time.time() + delay if delay > MAX_DELAY else None
    body, marker = _text(parcel.body)
    native = _native(parcel.properties)
    identity = {wire.ID: parcel.id} if parcel.type is None else {wire.TYPE: parcel.type, wire.ID: parcel.id}
    cut: Parcel | None = parcel
    while cut is not None:
        headers = {**marker, **parcel.headers, **identity, **wire.record(cut, entered, lost, due)}
        entry: Json = {"MessageBody": body, "MessageAttributes": _attributes(headers, native.sqs_types)}
        if size(entry) <= limit:
            break
        cut = wire.shortened(cut)
    else:
        raise _too_large(size(entry), limit)
    if native.sqs_trace:
        entry["MessageSystemAttributes"] = {"AWSTraceHeader": _string(native.sqs_trace)}
    if delay:
        entry["DelaySeconds"] = min(delay, MAX_DELAY)
    # A dead letter on FIFO is a group of its own: a held one would otherwise hide the rest of its group.
    return entry | (_fifo_ids(None) if fifo and isinstance(parcel, DeadLetter) else _ids(parcel.group, fifo))


def admit(parcel: Parcel, fifo: bool, limit: int, now: float, delay: int) -> Json:
    """The entry for a send. A new message must leave room for what we add later; one on its way may use it."""
    try:
        entry = encode(parcel, fifo, limit, entered=now + delay, delay=delay)
    except MessageTooLarge:
        if parcel.redrives and not parcel.trail and size(entry := _unrecorded(parcel, fifo)) <= limit:
            return entry
        raise
    room = limit - min(RESERVE, limit // 4)
    if not (parcel.trail or parcel.redrives) and size(entry) > room:
        raise _too_large(size(entry), room)
    return entry


def verbatim(message: Json, fifo: bool) -> Json:
    """Another sender's message as it came, for one so large that nothing of ours fits beside it."""
    attributes = {
        name: {key: value[key] for key in ("DataType", "StringValue", "BinaryValue") if key in value}
        for name, value in message.get("MessageAttributes", {}).items()
    }
    entry = {"MessageBody": message["Body"], "MessageAttributes": attributes}
    return entry | _ids(message["Attributes"].get("MessageGroupId"), fifo)


def group_id(group: str | None) -> str:
    if group is None:
        return f"{RESERVED_HEADER_PREFIX}none"
    if _GROUP_ID(group) and not group.startswith(RESERVED_HEADER_PREFIX):
        return group
    return RESERVED_HEADER_PREFIX + hashlib.sha256(group.encode()).hexdigest()


def decode(channel: Channel, message: Json, token: Any = None) -> tuple[Delivery, wire.State]:
    """Never raises for what a sender wrote: whatever of ours cannot be read counts as absent."""
    headers, types = read_headers(message)
    system = message["Attributes"]
    group = system.get("MessageGroupId")
    if group and not group.startswith(RESERVED_HEADER_PREFIX):
        headers.setdefault(wire.GROUP, group)
    body = message["Body"].encode()
    if headers.get(BODY) == "empty" and body == b"-":
        body = b""
    elif headers.get(BODY) == "base64":
        with suppress(ValueError):
            body = base64.b64decode(body, validate=True)
    trace = system.get("AWSTraceHeader")
    properties = msgspec.json.encode(_Native(types, trace)).decode() if types or trace else None
    state = wire.read_state(headers)
    id, sent = message["MessageId"], sent_at(message)
    return wire.delivery(channel, body, headers, state, id, None, sent, properties, token), state


def sent_at(message: Json) -> float:
    return int(message["Attributes"]["SentTimestamp"]) / 1000


def read_headers(message: Json) -> tuple[dict[str, str], dict[str, str]]:
    """All headers, ours too, and the data type of each that is not a plain string."""
    headers, types = {}, {}
    for name, attribute in message.get("MessageAttributes", {}).items():
        binary = attribute.get("BinaryValue")
        headers[name] = base64.b64encode(binary).decode() if binary else attribute.get("StringValue", "")
        if attribute["DataType"] != "String":
            types[name] = attribute["DataType"]
    if PACKED in headers:
        with suppress(msgspec.MsgspecError, RecursionError):
            headers = msgspec.json.decode(headers[PACKED], type=dict[str, str]) | headers
    return headers, types


def _unrecorded(parcel: Parcel, fifo: bool) -> Json:
    """The way back for a dead letter that `verbatim` buried: without our record, so under a new id."""
    body, marker = _text(parcel.body)
    headers = {**marker, **parcel.headers}
    if parcel.type is not None:
        headers[wire.TYPE] = parcel.type
    if parcel.group is not None and group_id(parcel.group) != parcel.group:
        headers[wire.GROUP] = parcel.group
    attributes = _attributes(headers, _native(parcel.properties).sqs_types)
    entry = {"MessageBody": body, "MessageAttributes": attributes}
    return entry | _ids(parcel.group, fifo)


def _text(body: bytes) -> tuple[str, dict[str, str]]:
    if not body:
        return "-", {BODY: "empty"}
    with suppress(UnicodeDecodeError):
        if not _FORBIDDEN(text := body.decode()):
            return text, {}
    return base64.b64encode(body).decode(), {BODY: "base64"}


def _attributes(headers: dict[str, str], types: dict[str, str]) -> Json:
    """Earlier headers have first claim on the ten attributes."""
    plain = [name for name, value in headers.items() if value and _NAME(name) and not _FORBIDDEN(value)]
    if len(plain) < len(headers) or len(plain) > MAX_ATTRIBUTES:
        del plain[MAX_ATTRIBUTES - 1 :]
    attributes = {name: _typed(headers[name], types.get(name)) for name in plain}
    if packed := {name: value for name, value in headers.items() if name not in attributes}:
        attributes[PACKED] = _string(json.dumps(packed, separators=(",", ":")))
    return attributes


def _typed(value: str, data_type: str | None) -> Json:
    if data_type is None or not _DATA_TYPE(data_type):
        return _string(value)
    if not data_type.startswith("Binary"):
        return {"DataType": data_type, "StringValue": value}
    with suppress(ValueError):
        if binary := base64.b64decode(value, validate=True):
            return {"DataType": data_type, "BinaryValue": binary}
    return _string(value)


def _string(value: str) -> Json:
    return {"DataType": "String", "StringValue": value}


def _native(properties: str | None) -> _Native:
    if properties:
        with suppress(msgspec.MsgspecError, RecursionError):
            return msgspec.json.decode(properties, type=_Native)
    return _Native()


def _ids(group: str | None, fifo: bool) -> Json:
    """On a standard queue the group names a tenant, and SQS keeps a busy one from delaying the others."""
    if fifo:
        return _fifo_ids(group_id(group))
    return {} if group is None else {"MessageGroupId": group_id(group)}


def _fifo_ids(group: str | None) -> Json:
    """SQS drops a de-duplication id that it has seen, so each entry has a new one."""
    fresh = uuid.uuid4().hex
    return {"MessageDeduplicationId": fresh, "MessageGroupId": group or RESERVED_HEADER_PREFIX + fresh}


def _too_large(taken: int, limit: int) -> MessageTooLarge:
    return MessageTooLarge(
        f"With its headers the message takes {taken:,} bytes on SQS, where this queue has room for "
        f"{limit:,} (a body that is not text grows by a third). "
        "Store the content elsewhere and send a reference."
    )
