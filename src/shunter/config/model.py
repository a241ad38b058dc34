"""The rules file as checked data. Durations are seconds, sizes bytes, and `where` is "file:line"."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

DEFAULT_BROKER = "sqlite:///shunter.db"


class Channel(Struct, frozen=True, omit_defaults=True):
    name: str
    fifo: bool = False
    max_attempts: int | None = 5  # None is `unlimited`.
    backoff: float = 10.0
    max_backoff: float = 900.0
    on_exhausted: Literal["block", "dead"] = "block"
    lease: float = 30.0
    ttl: float | None = None
    max_length: int | None = None
    max_size: int = 1024 * 1024
    types: tuple[str, ...] = ()  # If any are named, the channel takes no others.
    brake: int | None = None
    broker: str | None = None  # A name under `brokers`.
    queue: str | None = None
    dead_letters: str | None = None
    collect: bool = False
    explicit_defaults: tuple[str, ...] = ()  # The keys that the file states although it need not.
    # The rest is set only on settings that a broker stores.
    version: int = 0
    earlier: tuple[str, ...] = ()  # Fingerprints of the shared settings that these replaced, oldest first.
    files: str = ""  # Fingerprints of the rules files that have been in force, oldest first.
    origin: str = ""  # A fingerprint of the one file that stated all the shared settings, if one did.

    def states(self, key: str) -> bool:
        return key in self.explicit_defaults or getattr(self, key) != getattr(UNSTATED, key)

    def supersedes(self, stored: Channel) -> bool:
        """Whether to store these settings. Of two writers who made the same version, the first wins."""
        return self != stored and not 0 < self.version <= stored.version


UNSTATED = Channel("")


class Recipients(Struct, frozen=True, tag=True):
    """One channel, or a fixed list."""

    channels: tuple[str, ...]


class Each(Struct, frozen=True, tag=True):
    """The channels that `field` names, all of which must be among `channels`."""

    channels: tuple[str, ...]
    field: str


class LeastLoaded(Struct, frozen=True, tag=True):
    channels: tuple[str, ...]


class Split(Struct, frozen=True, tag=True):
    channels: tuple[str, ...]
    weights: tuple[float, ...]
    by: str | None = None


Destination: TypeAlias = Recipients | Each | LeastLoaded | Split


class Rule(Struct, frozen=True):
    name: str
    to: Destination
    when: str | None = None
    overrides: tuple[str, ...] = ()
    where: str = ""


class Example(Struct, frozen=True):
    """A message, and the channels it must reach or the reason for which it must die."""

    body: bytes
    type: str | None = None
    headers: dict[str, str] = {}
    now: str | None = None  # ISO 8601, in the router's time zone unless it has an offset.
    to: tuple[str, ...] = ()
    dead: str | None = None
    where: str = ""


class Router(Struct, frozen=True):
    name: str
    source: str  # `from`
    rules: tuple[Rule, ...] = ()
    match: Literal["one", "first", "all"] = "one"
    unmatched: Literal["dead", "drop"] | Recipients = "dead"
    dynamic: bool = False
    timezone: str | None = None
    history: float | None = None
    namespaces: dict[str, str] = {}
    examples: tuple[Example, ...] = ()
    where: str = ""


class AlertTarget(Struct, frozen=True):
    """Exactly one of `log`, `webhook` and `email` is set."""

    log: bool = False
    webhook: str | None = None
    email: tuple[str, ...] = ()
    after: float = 0.0  # How old the trouble must be before this target hears of it.
    where: str = ""


class Alerts(Struct, frozen=True):
    to: tuple[AlertTarget, ...] = (AlertTarget(log=True),)
    repeat: float = 3600.0
    stale_after: float = 3600.0
    stuck_after: float = 300.0
    behind_after: float = 300.0
    down_after: float = 10.0
    smtp: str | None = None  # smtp://, smtp+starttls:// or smtps://
    sender: str | None = None  # `from`
    include_text: bool = False
    include_body: bool = False

    @property
    def tells_people(self) -> bool:
        """Whether alerts go anywhere but the log."""
        return any(not target.log for target in self.to)


class Config(Struct, frozen=True):
    broker: str = DEFAULT_BROKER  # Here and below, SQLite paths have been made absolute.
    brokers: dict[str, str] = {}
    store: str | None = None
    channels: dict[str, Channel] = {}
    routers: dict[str, Router] = {}
    alerts: Alerts = Alerts()
    accept_retention: bool = False
    create: bool = True  # False only checks that queues and tables exist.
    path: str | None = None
    program: str | None = None  # Where there is no file, the module that declared all this.
    text: str = ""  # The file as it was read.
