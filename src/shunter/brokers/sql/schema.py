"""The tables, and their version.

A message's content is written once. Each copy of it in a channel is a narrow delivery, in one state:

- OPEN: ready from `visible_at` on. Until then it is leased, if it has a token, or in backoff.
- PARKED: as OPEN, but nobody waits for it. A claim opens it when `visible_at` has come.
- FOLLOWING: behind the head of its FIFO group.
- HOLDING: no message, but the place of a dead letter in its group, which cannot pass it.

Only rows on FIFO channels have a `position`. It is 0 for a group's head, and rises with arrival for
the rest; `ref` breaks ties. `deadline` is on the sender's clock, the other times on the database's.

Where a statement says `state + 0`, `channel || ''` or `coalesce(position, …)`, it keeps the planner
from an index that is only cheap while the table is small.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Final

from shunter.brokers.sql.database import Session
from shunter.brokers.sql.store.schema import TABLES as STORE_TABLES
from shunter.errors import Unsupported, UsageError

OPEN: Final = 0
PARKED: Final = 1
FOLLOWING: Final = 2
HOLDING: Final = 3

# Each dialect fills in {key} (a 64-bit integer primary key), {serial} (one that numbers itself) and {blob}.
_TABLES = (
    "CREATE TABLE shunter_meta (version INTEGER NOT NULL, identity TEXT NOT NULL, last_ref BIGINT NOT NULL)",
    "CREATE TABLE shunter_channels (name TEXT PRIMARY KEY, settings TEXT NOT NULL)",
    # A channel with a `max_length` holds as many messages as its changes add up to.
    "CREATE TABLE shunter_lengths (channel TEXT NOT NULL, change BIGINT NOT NULL)",
    "CREATE INDEX shunter_lengths_by_channel ON shunter_lengths (channel)",
    """CREATE TABLE shunter_messages (
        message {key},
        id TEXT NOT NULL,
        envelope TEXT NOT NULL,
        body {blob} NOT NULL
    )""",
    # Only messages with more than one holder have a row.
    "CREATE TABLE shunter_shares (message {key}, holders INTEGER NOT NULL)",
    """CREATE TABLE shunter_deliveries (
        ref {key},
        message BIGINT,
        channel TEXT NOT NULL,
        state SMALLINT NOT NULL DEFAULT 0,
        visible_at DOUBLE PRECISION NOT NULL,
        token BIGINT,
        lost INTEGER NOT NULL DEFAULT 0,
        attempt INTEGER NOT NULL DEFAULT 1,
        lane TEXT NOT NULL DEFAULT '',
        position BIGINT,
        letter BIGINT,
        deadline DOUBLE PRECISION,
        ends_at DOUBLE PRECISION,
        expires_at DOUBLE PRECISION,
        redrives INTEGER NOT NULL DEFAULT 0,
        remaining TEXT,
        trail TEXT NOT NULL DEFAULT '',
        failures TEXT NOT NULL DEFAULT ''
    )""",
    "CREATE INDEX shunter_deliveries_by_time ON shunter_deliveries (channel, state, visible_at, ref)",
    """CREATE INDEX shunter_deliveries_by_lane ON shunter_deliveries (channel, lane, position, ref)
        WHERE position IS NOT NULL""",
    """CREATE INDEX shunter_deliveries_by_expiry ON shunter_deliveries (expires_at)
        WHERE expires_at IS NOT NULL""",
    # `place` is the ref of the HOLDING row, if the letter holds up its group.
    """CREATE TABLE shunter_dead_letters (
        ref {key},
        message BIGINT NOT NULL,
        channel TEXT NOT NULL,
        place BIGINT,
        reason TEXT NOT NULL,
        cause TEXT NOT NULL,
        died_at DOUBLE PRECISION NOT NULL,
        attempt INTEGER NOT NULL,
        attempts INTEGER NOT NULL,
        deadline DOUBLE PRECISION,
        redrives INTEGER NOT NULL,
        remaining TEXT,
        trail TEXT NOT NULL,
        failures TEXT NOT NULL,
        detail TEXT NOT NULL
    )""",
    "CREATE INDEX shunter_dead_letters_by_channel ON shunter_dead_letters (channel, ref)",
    "CREATE INDEX shunter_dead_letters_by_cause ON shunter_dead_letters (channel, reason, cause, died_at)",
    """CREATE TABLE shunter_records (
        kind TEXT NOT NULL,
        key TEXT NOT NULL,
        value {blob} NOT NULL,
        expires_at DOUBLE PRECISION,
        PRIMARY KEY (kind, key)
    )""",
)

# Step n leads from version n to n + 1. Once released, a step never changes: add another.
MIGRATIONS = [(*_TABLES, *STORE_TABLES)]


def current_identity(session: Session, place: str) -> str | None:
    """The identity of a database that has our tables, or None if they need migrating."""
    [(version, identity)] = session.rows("SELECT version, identity FROM shunter_meta")
    if version > len(MIGRATIONS):
        raise Unsupported(
            f"{place} was written by a newer Shunter: its tables have version {version}, and this "
            f"release knows {len(MIGRATIONS)}. Nothing was changed. Upgrade Shunter."
        )
    return identity if version == len(MIGRATIONS) else None


def migrate(session: Session, types: Mapping[str, str], *, fresh: bool) -> None:
    """Bring the tables up to date. The caller keeps other processes out."""
    version = 0 if fresh else session.value("SELECT version FROM shunter_meta")
    for step in MIGRATIONS[version:]:
        for statement in step:
            session.run(statement.format_map(types))
    if fresh:
        statement = "INSERT INTO shunter_meta VALUES (:latest, :identity, 0)"
        session.run(statement, latest=len(MIGRATIONS), identity=str(uuid.uuid4()))
    elif version < len(MIGRATIONS):
        session.run("UPDATE shunter_meta SET version = :latest", latest=len(MIGRATIONS))


def not_set_up(place: str) -> UsageError:
    return UsageError(
        f'{place} lacks this release\'s tables, and "create" is off. Run "shunter apply" once with it on.'
    )
