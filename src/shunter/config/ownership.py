"""Whose settings count when several files, or several versions of one, declare the same channel.

- Retry settings belong to whoever reads the channel. The broker keeps a copy for readers that have no file.
- Shared settings are those that the broker stores. A reader's file speaks for all of them, and any
  other file only for those that it states.
- A file is older than what is stored if it was in force once, and has since been replaced. One that
  brings back earlier settings and is otherwise new is an edit.
"""

from __future__ import annotations

import os
import socket
from base64 import urlsafe_b64encode
from collections.abc import Collection, Iterable
from functools import lru_cache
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
_FILES_REMEMBERED = 24
_FILE_LENGTH = 5
_UNRECORDED = "?"  # It stands for the files that release 0.1 has stored.
_OF_A_READER = "+"  # It follows the fingerprint of a file with which a worker has read the channel.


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


def created(declared: Channel, config: Config, *, reads: bool = False) -> Channel:
    channel = replace(declared, version=1, origin=_origin(config, reads))
    return _with_file(channel, declared, config, reads)


def is_readers_file(config: Config, declared: Channel, stored: Channel) -> bool:
    """Whether a worker has read the channel under this very file, which `apply` and `doctor` cannot see."""
    return _fingerprint(config, declared) + _OF_A_READER in stored.files.split()


def revise(
    declared: Channel,
    stored: Channel | None,
    config: Config,
    *,
    reads: bool,
    applying: bool,
    fixed: Collection[str] = (),
) -> Revision:
    """`applying` is true for `apply` and false for a worker. `fixed` settings need a new queue to change."""
    if stored is None:
        return Revision(declared, None, created(declared, config, reads=reads))
    origin = _origin(config, reads)
    is_origin = origin != "" and origin == stored.origin
    owns = reads or (applying and (is_origin or is_readers_file(config, declared, stored)))
    spoken_for = keys = [key for key in SHARED if owns or declared.states(key)]
    retry = [key for key in RETRY if owns or (applying and declared.states(key))]
    if not applying:
        keys = [key for key in keys if key not in _left_to_apply(declared, stored, reads, fixed)]
    newer_from = _newer_from(config, declared, stored, keys)
    if older := newer_from is not None and not applying:
        keys = retry = []
    elif declared.fifo and not stored.fifo and "fifo" in fixed and not applying:
        raise ConfigError(
            f'"{declared.name}" needs a new queue to become FIFO, and only "shunter apply" makes one. '
            "Let the channel drain, and run that first."
        )
    after = replace(
        stored,
        collect=declared.collect if owns else stored.collect,
        explicit_defaults=(declared if "max_attempts" in retry else stored).explicit_defaults,
        **{key: getattr(declared, key) for key in (*keys, *retry)},
    )
    if differing(stored, after, SHARED):
        # After going back on purpose, the settings that were left behind are no older ones.
        after = replace(after, earlier=stored.earlier[:newer_from] if newer_from else _with_latest(stored))
    if differing(stored, after, (*SHARED, *RETRY)):
        after = replace(after, origin="" if differing(declared, after, SHARED) else origin)
    else:
        # Once another reads the channel, the file that stated its settings may no longer take them back.
        after = replace(stored, origin="") if reads and not is_origin else stored
    kept = differing(declared, after, SHARED if applying else spoken_for)
    if spoken_for and not (applying and kept):
        after = _with_file(after, declared, config, reads)
    version = stored.version + (after != stored)
    return Revision(declared, stored, replace(after, broker=declared.broker, version=version), kept, older)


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


def _left_to_apply(declared: Channel, stored: Channel, reads: bool, fixed: Collection[str]) -> set[str]:
    """A worker never ends a channel's order, makes a queue anew, or takes a type from another's channel."""
    left = {"fifo", "on_exhausted"} if stored.fifo and not declared.fifo else set()
    if not reads and set(stored.types) - set(declared.types):
        left.add("types")
    return left | (set(fixed) - {"fifo"})


def _origin(config: Config, reads: bool) -> str:
    """Tells a file that was edited from another app's. Containers share paths, so the host counts too.

    A program that declares its channels in Python stands for the file. As a reader it needs no origin,
    since it applies with its handlers.
    """
    path = config.path or (None if reads else config.program)
    return _digest((socket.gethostname(), os.path.realpath(path)))[:16] if path else ""


def _fingerprint(config: Config, declared: Channel) -> str:
    """The settings count beside the text, since they may come from the environment or from Python."""
    return _digest((_digest_of_lines(config.text), _parts(declared, SHARED)))[:_FILE_LENGTH]


@lru_cache(maxsize=1)  # Each of the file's channels asks.
def _digest_of_lines(text: str) -> str:
    return _digest(text.splitlines())


def _files_of(channel: Channel) -> list[str]:
    return channel.files.split() or ([_UNRECORDED] if channel.earlier else [])


def _with_file(channel: Channel, declared: Channel, config: Config, reads: bool) -> Channel:
    mark, files = _fingerprint(config, declared), _files_of(channel)
    entry = mark + _OF_A_READER if reads else mark
    if config.path is None or entry in files or mark + _OF_A_READER in files:
        return channel
    files = [*(each for each in files if each != mark), entry]
    return replace(channel, files=" ".join(files[-_FILES_REMEMBERED:]))


def _newer_from(config: Config, declared: Channel, stored: Channel, keys: list[str]) -> int | None:
    """If the file is an older one, where in `earlier` the versions begin that came after it."""
    if not differing(declared, stored, keys):
        return None
    # Without a file, or where some are not on record, the settings alone have to tell.
    known = {each.removesuffix(_OF_A_READER) for each in _files_of(stored)}
    if config.path and known.isdisjoint([_UNRECORDED, _fingerprint(config, declared)]):
        return None
    starts, wanted = [SHARED.index(key) * _PART_LENGTH for key in keys], _parts(declared, keys)
    for number, each in reversed(list(enumerate(stored.earlier, 1))):
        if [each[at : at + _PART_LENGTH] for at in starts] == wanted:
            return number
    return None


def _with_latest(stored: Channel) -> tuple[str, ...]:
    latest = "".join(_parts(stored, SHARED))
    return (*(each for each in stored.earlier if each != latest), latest)[-_VERSIONS_REMEMBERED:]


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
