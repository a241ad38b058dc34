"""Declaring, emptying and deleting channels."""

from __future__ import annotations

from collections.abc import Sequence

from shunter.brokers.sql import bodies, channels, groups, reports
from shunter.brokers.sql.database import Database, Session
from shunter.brokers.sql.schema import FOLLOWING, HOLDING, OPEN, PARKED
from shunter.config.model import Channel
from shunter.errors import ConfigError

_ERASED_AT_ONCE = 5000  # Other writers get their turn between batches.


def declare(session: Session, wanted: Sequence[Channel], update: bool) -> None:
    names = [channel.name for channel in wanted]
    session.lock([channels.DECLARING])
    stored = channels.hold(session, names)
    for channel in wanted:
        before = stored.get(channel.name)
        if before is None or (update and channel.supersedes(before)):
            _store(session, channel, before)


def _store(session: Session, channel: Channel, before: Channel | None) -> None:
    name = channel.name
    if before and before.fifo != channel.fifo and reports.holds_messages(session, name):
        raise ConfigError(f'"fifo" cannot change while "{name}" holds messages. Drain or move them first.')
    session.run(
        """INSERT INTO shunter_channels VALUES (:name, :settings)
           ON CONFLICT (name) DO UPDATE SET settings = excluded.settings""",
        name=name,
        settings=channels.settings_text(channel),
    )
    if before and channels.blocks(before) and not channels.blocks(channel):
        holding = f"SELECT ref FROM shunter_deliveries WHERE channel = :name AND state = {HOLDING}"
        groups.free(session, name, [ref for (ref,) in session.rows(holding, name=name)])
    if channel.max_length is not None:
        channels.measure(session, channel)


def purge(database: Database, name: str) -> int:
    """Erase what waits. Dead letters keep their places, and what is sent meanwhile may stay."""
    with database.read() as session:
        waiting = reports.stats(session, [name]).get(name)
    total = waiting.ready + waiting.delayed if waiting else 0
    erased = 0
    # Followers go first, or each head's end would hand its follower to a worker.
    for state in (FOLLOWING, PARKED, OPEN):
        while erased < total:
            with database.write(erasing=True) as session:
                count = _erase(session, name, state, "token IS NULL OR visible_at <= :now")
            erased += count
            if count < _ERASED_AT_ONCE:
                break
    return erased


def delete(database: Database, name: str) -> None:
    """The channel goes last, with whatever has arrived since, so a kill half-way strands nothing."""
    purge(database, name)
    while True:
        with database.write(erasing=True) as session:
            session.lock([name])
            if _erase_dead_letters(session, name):
                continue
            if any(_erase(session, name, state) for state in (FOLLOWING, PARKED, OPEN)):
                continue
            session.run("DELETE FROM shunter_deliveries WHERE channel = :name AND message IS NULL", name=name)
            session.run("DELETE FROM shunter_lengths WHERE channel = :name", name=name)
            session.run("DELETE FROM shunter_channels WHERE name = :name", name=name)
            return


def _erase(session: Session, name: str, state: int, only: str = "TRUE") -> int:
    channel = channels.hold(session, [name]).get(name)
    erased = session.rows(
        f"""DELETE FROM shunter_deliveries WHERE ref IN (
               SELECT ref FROM shunter_deliveries WHERE channel = :name AND state = :state AND ({only})
               LIMIT :limit FOR UPDATE SKIP LOCKED
           ) RETURNING message, lane""",
        name=name,
        state=state,
        now=session.now,
        limit=_ERASED_AT_ONCE,
    )
    bodies.recount(session, dropped=[message for message, _ in erased])
    if channel:
        channels.tally(session, channel, -len(erased))
        if channel.fifo:
            groups.promote(session, name, [lane for _, lane in erased])
    return len(erased)


def _erase_dead_letters(session: Session, name: str) -> int:
    erased = session.rows(
        """DELETE FROM shunter_dead_letters WHERE ref IN (
               SELECT ref FROM shunter_dead_letters WHERE channel = :name LIMIT :limit
           ) RETURNING message, place""",
        name=name,
        limit=_ERASED_AT_ONCE,
    )
    groups.free(session, name, [place for _, place in erased if place])
    bodies.recount(session, dropped=[message for message, _ in erased])
    return len(erased)
