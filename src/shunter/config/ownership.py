"""Whose settings count when several files, or several versions of one, declare the same channel.

- Retry settings belong to whoever reads the channel. The broker keeps a copy for readers that have no file.
- Shared settings are those that the broker stores. A reader's file speaks for all of them, and any
  other file only for those that it states.
- A file is older than what is stored if all that it speaks for was stored together once before.
"""

from __future__ import annotations

import os
import socket
from base64 import urlsafe_b64encode
from collections.abc import Collection, Iterable
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from shunter.config.model import Channel, Config
from shunter.durations import spoken
from shunter.errors import ConfigError

RETRY = ("max_attempts", "backoff", "max_backoff", "lease", "brake")
# A stored fingerprint has one part for each of these, in this order. Add new keys at the end.
SHARED = ("fifo", "on_exhausted", "types", "max_length", "max_size", "ttl", "queue", "dead_letters")

_DURATIONS = ("backoff", "max_backoff", "lease", "ttl")
_PART_LENGTH = 4
_VERSIONS_REMEMBERED = 16


class Revision(Struct, frozen=True):
    """What one file does to one channel's stored settings."""

    declared: Channel
    before: Channel | None
    after: Channel
    kept: tuple[str, ...] = ()  # The shared settings that stay as stored although the file has others.
    older: bool = False  # They stay because the file is an older one.

    @property
    def changes(self) -> str:
        """Such as "ttl: none -> 1h". Empty if the channel is new or stays as it is."""
        if (before := self.before) is None:
            return ""
        keys = differing(before, self.after, (*SHARED, *RETRY))
        return "; ".join(f"{key}: {shown(before, key)} -> {shown(self.after, key)}" for key in keys)


def in_force(declared: Channel, stored: Channel | None) -> Channel:
    """The channel with the broker's shared settings, and the file's own for the rest."""
    if stored is None:
        return declared
    return replace(declared, **{key: getattr(stored, key) for key in SHARED})


def created(declared: Channel, origin: str) -> Channel:
    return replace(declared, version=1, origin=origin)


def origin_of(config: Config, *, reads: bool = False) -> str:
    """Tells a file that was edited from another app's. Containers share paths, so the host counts too.

    A program that declares its channels in Python stands for the file. As a reader it needs no origin,
    since it applies with its handlers.
    """
    path = config.path or (None if reads else config.program)
    return _digest((socket.gethostname(), os.path.realpath(path)))[:16] if path else ""


def revise(
    declared: Channel,
    stored: Channel | None,
    *,
    reads: bool,
    applying: bool,
    origin: str,
    fixed: Collection[str] = (),
) -> Revision:
    """`applying` is true for `apply` and false for a worker. `fixed` settings need a new queue to change."""
    if stored is None:
        return Revision(declared, None, created(declared, origin))
    owns = reads or (applying and origin != "" and origin == stored.origin)
    keys = [key for key in SHARED if owns or declared.states(key)]
    retry = [key for key in RETRY if owns or (applying and declared.states(key))]
    spoken_for, older = keys, False
    if not applying:
        keys = [key for key in keys if key not in _left_to_apply(declared, stored, fixed)]
        if older := bool(differing(declared, stored, keys)) and _was_stored(declared, stored, keys):
            keys = retry = []
        elif declared.fifo and not stored.fifo and "fifo" in fixed:
            raise ConfigError(
                f'"{declared.name}" needs a new queue to become FIFO, and only "shunter apply" makes one. '
                "Let the channel drain, and run that first."
            )
    after = replace(
        stored,
        broker=declared.broker,
        collect=declared.collect if owns else stored.collect,
        explicit_defaults=(declared if "max_attempts" in retry else stored).explicit_defaults,
        **{key: getattr(declared, key) for key in (*keys, *retry)},
    )
    if differing(stored, after, (*SHARED, *RETRY)):
        earlier = stored.earlier
        if differing(stored, after, SHARED):
            last = "".join(_parts(stored, SHARED))
            earlier = (*(each for each in earlier if each != last), last)[-_VERSIONS_REMEMBERED:]
        alone = not differing(declared, after, SHARED)
        after = replace(after, version=stored.version + 1, earlier=earlier, origin=origin if alone else "")
    elif reads and stored.origin not in ("", origin):
        # The file that stated them may no longer take them back.
        after = replace(stored, broker=declared.broker, version=stored.version + 1, origin="")
    else:
        after = replace(stored, broker=declared.broker)
    kept = differing(declared, after, SHARED if applying else spoken_for)
    return Revision(declared, stored, after, kept, older)


def differing(one: Channel, other: Channel, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if _value(one, key) != _value(other, key))


def listed(channel: Channel, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}: {shown(channel, key)}" for key in keys)


def shown(channel: Channel, key: str) -> str:
    value = getattr(channel, key)
    if key == "max_attempts":
        return "default" if not channel.states(key) else str(value or "unlimited")
    if value is None or value == ():
        return "none"
    if key == "types":
        return f"[{', '.join(value)}]"
    if isinstance(value, bool):
        return str(value).lower()
    return spoken(value) if key in _DURATIONS else str(value)


def _left_to_apply(declared: Channel, stored: Channel, fixed: Collection[str]) -> set[str]:
    """A worker never ends a channel's order, and never makes a queue anew."""
    left = {"fifo", "on_exhausted"} if stored.fifo and not declared.fifo else set()
    return left | (set(fixed) - {"fifo"})


def _was_stored(declared: Channel, stored: Channel, keys: list[str]) -> bool:
    starts = [SHARED.index(key) * _PART_LENGTH for key in keys]
    wanted = _parts(declared, keys)
    return any([each[at : at + _PART_LENGTH] for at in starts] == wanted for each in stored.earlier)


def _parts(channel: Channel, keys: Iterable[str]) -> list[str]:
    return [_digest(_value(channel, key))[:_PART_LENGTH] for key in keys]


def _value(channel: Channel, key: str) -> object:
    """The setting in a form that is equal wherever its meaning is."""
    value = getattr(channel, key)
    if key == "max_attempts":
        return value, channel.states(key)
    if key == "types":
        return sorted(set(value))
    return float(value) if key in _DURATIONS and value is not None else value


def _digest(value: object) -> str:
    return urlsafe_b64encode(sha256(repr(value).encode()).digest()).decode()
