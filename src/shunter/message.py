"""A message at each stage of its life, as frozen data.

Times are seconds since the epoch. `trail` and `failures` are JSON Lines that stay text until
somebody asks, because every message carries them and few are ever looked at.
"""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from shunter.errors import Reason

RESERVED_HEADER_PREFIX = "shunter-"


class Headers(dict[str, str]):
    """Read-only, so that no handler or routing function can change what is passed on."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A message's headers are read-only. Copy them with dict(message.headers).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type[Headers], tuple[dict[str, str]]]:
        return Headers, (dict(self),)


NO_HEADERS = Headers()


class Hop(Struct, frozen=True, array_like=True):
    """One routing step: which rules, of which version of which router, took a message out of `channel`."""

    channel: str
    router: str
    rules: tuple[str, ...]
    version: str


class Failure(Struct, frozen=True, omit_defaults=True):
    """One failed attempt, or one earlier death."""

    at: float
    attempt: int
    error: str
    started_in: str | None = None  # The channel in which a handler has started on a message with a ttl.


class Message(Struct, frozen=True, gc=False):
    """What a handler sees."""

    id: str
    body: bytes
    type: str | None = None
    headers: Headers = NO_HEADERS
    group: str | None = None
    timestamp: float = 0.0
    attempt: int = 1

    @property
    def sent_at(self) -> datetime:
        return datetime.fromtimestamp(self.timestamp, timezone.utc)

    def json(self) -> Any:
        """The decoded body. Raises `UnreadableBody` if it is not JSON."""
        from shunter.jsonbody import decode_json

        return decode_json(self.body)


class Parcel(Message, frozen=True, gc=False):
    """A message with all that travels with it from channel to channel, and from broker to broker."""

    properties: str | None = None  # A broker's native properties as JSON; other brokers only carry them.
    ttl: float | None = None  # The sender's, kept so that a redrive can start it afresh.
    deadline: float | None = None  # When the sender's `ttl` ends.
    trail: str = ""
    failures: str = ""
    redrives: int = 0
    remaining: tuple[str, ...] = ()  # Destinations still owed a copy, then the hop that chose them.

    @property
    def hops(self) -> list[Hop]:
        return _HOPS.decode_lines(self.trail)

    @property
    def errors(self) -> list[Failure]:
        return _FAILURES.decode_lines(self.failures)


class Delivery(Parcel, frozen=True, gc=False):
    """A message in one channel, usually under a lease."""

    channel: str = ""
    ref: int | str = ""
    token: Any = None  # The adapter's proof of the lease.
    lost: int = 0  # Leases that ended without a settle since a handler last came back from it.
    expires_at: float | None = None  # The earlier of `deadline` and the channel's `ttl`, on our own clock.

    @property
    def started(self) -> bool:
        """Whether a handler has started on it in this channel. After a lost lease, one may have."""
        if self.attempt > 1 or self.lost:
            return True
        return bool(self.failures) and any(last.started_in == self.channel for last in self.errors[-1:])

    def has_expired(self, now: float) -> bool:
        """A ttl limits only the wait for the first handler."""
        return self.expires_at is not None and self.expires_at <= now and not self.started


class DeadLetter(Parcel, frozen=True, gc=False):
    """A message that failed in `channel`, whole, with the reason beside it."""

    channel: str = ""
    ref: int | str = ""
    reason: Reason = "failed"
    cause: str = ""
    detail: str = ""
    attempts: int = 0
    died_at: float = 0.0


_HOPS = msgspec.json.Decoder(Hop)
_FAILURES = msgspec.json.Decoder(Failure)


def as_line(entry: Hop | Failure) -> str:
    """The line that stands for `entry` in a `trail` or in `failures`."""
    return msgspec.json.encode(entry).decode() + "\n"
