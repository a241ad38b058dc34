"""Turn what a sender passes into checked parcels."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace
from uuid_utils import uuid7

from shunter.config.model import Channel
from shunter.durations import seconds, spoken
from shunter.errors import InvalidMessage, UsageError
from shunter.message import NO_HEADERS, RESERVED_HEADER_PREFIX, Headers, Message, Parcel

Duration: TypeAlias = float | timedelta | str

MAX_LABEL_BYTES = 255
MAX_HEADERS_BYTES = 32 * 1024
_SAME_MOMENT = 0.001  # Messages with one timestamp share their encoded labels, which keeps bulk sends fast.
_READY_MADE = (str, bytes, bytearray, memoryview)

# Adds the current trace to a send's headers. `App.instrument` sets it.
stamp: Callable[[Mapping[str, str] | None], Mapping[str, str] | None] | None = None


def new_parcels(
    bodies: Iterable[object],
    now: float,
    type: str | None = None,
    headers: Mapping[str, str] | None = None,
    group: str | None = None,
    ttl: Duration | None = None,
    id: str | None = None,
    delay: Duration | None = None,
) -> list[Parcel]:
    """As `_parcels`, for bodies that are all at hand."""
    return list(_parcels(bodies, lambda: now, type, headers, group, ttl, id, delay))


def parcel_stream(bodies: Iterable[object], clock: Callable[[], float], **labels: Any) -> Iterator[Parcel]:
    """As `_parcels`, for what a caller has passed to `send_many`."""
    if isinstance(bodies, (*_READY_MADE, Mapping)) or hasattr(bodies, "model_dump"):
        raise UsageError("send_many takes a list or another iterable of bodies. For one body, call send.")
    return _parcels(bodies, clock, **labels)


def for_one_commit(stream: Iterable[Parcel], clock: Callable[[], float]) -> list[Parcel]:
    """No handler can have any of them until the last has been made, so their ttl starts then."""
    parcels = list(stream)
    now = clock()
    return [each if each.ttl is None else replace(each, deadline=now + each.ttl) for each in parcels]


def _parcels(
    bodies: Iterable[object],
    clock: Callable[[], float],
    type: str | None = None,
    headers: Mapping[str, str] | None = None,
    group: str | None = None,
    ttl: Duration | None = None,
    id: str | None = None,
    delay: Duration | None = None,
) -> Iterator[Parcel]:
    """Each is stamped when its body is taken. A `Message` among the bodies brings its own id and labels."""
    if not (type is group is id is None):
        type, group, id = _label("type", type), _label("group", group), _label("id", id)
    if stamp:
        headers = stamp(headers)
    common = _headers(headers) if headers else NO_HEADERS
    lifetime = None if ttl is None else _lifetime(ttl, delay)
    stale_at = -math.inf
    for body in bodies:
        if (taken := clock()) > stale_at:
            now, stale_at = taken, taken + _SAME_MOMENT
            deadline = None if lifetime is None else now + lifetime
        its_id, its_type, its_headers, its_group = id, type, common, group
        if isinstance(body, Message):
            its_id = id or _label("id", body.id or None)
            its_type = type or _label("type", body.type)
            its_group = group or _label("group", body.group)
            its_headers = _headers({**body.headers, **common})
            body = body.body
        encoded = encode_body(body)
        yield Parcel(
            its_id or str(uuid7()),
            encoded,
            its_type,
            its_headers,
            its_group,
            now,
            1,
            None,
            lifetime,
            deadline,
        )


def _lifetime(ttl: Duration, delay: Duration | None) -> float:
    lifetime = seconds(ttl, "ttl")
    if delay is not None and (wait := seconds(delay, "delay")) and wait >= lifetime:
        raise InvalidMessage(
            f"With a delay of {spoken(wait)} and a ttl of {spoken(lifetime)}, the message would expire before "
            "it is due. The ttl counts from the send, so make it longer than the delay."
        )
    return lifetime


def delay_for(channel: Channel, delay: Duration | None) -> float:
    wait = 0.0 if delay is None else seconds(delay, "delay")
    if wait and channel.fifo:
        raise InvalidMessage(
            f'"{channel.name}" is a FIFO channel, where a delay would break the order. Send without one.'
        )
    return wait


def _as_builtins(value: object) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    # The leaves of a pydantic model (URLs, secrets, addresses) have a JSON form that only pydantic knows.
    if value.__class__.__module__.startswith(("pydantic", "ipaddress", "pathlib")):
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value)
    raise TypeError(f"{value.__class__.__name__} has no JSON form")


def _as_number(value: Decimal) -> msgspec.Raw:
    if not value.is_finite():
        raise ValueError(f"{value} is not a number in JSON")
    return msgspec.Raw(str(value))


_to_json = msgspec.json.Encoder(enc_hook=_as_builtins, decimal_format=_as_number).encode
_to_msgpack = msgspec.msgpack.Encoder(enc_hook=_as_builtins).encode
_PACKED_NAN_OR_INFINITY = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


def encode_body(body: object) -> bytes:
    """Bytes as they are, text as UTF-8, anything else as JSON."""
    try:
        if body.__class__ is not dict and isinstance(body, _READY_MADE):
            return body.encode() if isinstance(body, str) else bytes(body)
        encoded = _to_json(body)
        # msgspec writes a float that is not finite as null.
        if encoded.find(b"null") >= 0 and _may_hold_nan(body):
            json.dumps(msgspec.to_builtins(body, enc_hook=_as_builtins, str_keys=True), allow_nan=False)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidMessage(
            f"The body cannot be sent ({error}). Pass bytes, valid text, or data that JSON can hold, "
            "without NaN or infinity."
        ) from error
    return encoded


def _may_hold_nan(body: object) -> bool:
    """A quick look that spares most bodies with a null the slow, exact one."""
    try:
        return _PACKED_NAN_OR_INFINITY.search(_to_msgpack(body)) is not None
    except OverflowError:
        return True


def _label(what: str, value: str | None) -> str | None:
    if value is not None and (not 0 < _size(what, value) <= MAX_LABEL_BYTES or "\0" in value):
        raise InvalidMessage(f"The {what} must have 1 to {MAX_LABEL_BYTES} bytes, and no NUL.")
    return value


def _size(what: str, value: object) -> int:
    if not isinstance(value, str):
        raise InvalidMessage(f"The {what} must be a string, not {value.__class__.__name__}. Use str().")
    try:
        return len(value.encode())
    except UnicodeEncodeError as error:
        raise InvalidMessage(f"The {what} is not valid Unicode: it holds a lone surrogate.") from error


def _headers(headers: Mapping[str, str] | None) -> Headers:
    if not headers:
        return NO_HEADERS
    size = 0
    for name, value in headers.items():
        _label("name of a header", name)
        if name.lower().startswith(RESERVED_HEADER_PREFIX):
            raise InvalidMessage(
                f"Header names that start with {RESERVED_HEADER_PREFIX} are reserved: {name!r}."
            )
        size += len(name.encode()) + _size(f"header {name!r}", value)
    if size > MAX_HEADERS_BYTES:
        raise InvalidMessage(
            f"The headers have {size:,} bytes, and the limit is {MAX_HEADERS_BYTES:,}. Move the rest into the body."
        )
    return Headers(headers)
