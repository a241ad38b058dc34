"""The records of subscriptions.

A record is filed under the name of the router through which it was made, which is where every
release looks for it. Whose it is stands in its value, so one channel's may be under several names.
"""

from __future__ import annotations

from typing import NamedTuple

from shunter.brokers.sql.database import Session

_KIND = "subscription:"


class Place(NamedTuple):
    router: str
    key: str

    @property
    def kind(self) -> str:
        return _KIND + self.router


def read(session: Session) -> dict[Place, bytes]:
    """All that have not expired."""
    statement = """SELECT kind, key, value FROM shunter_records
                   WHERE kind LIKE :kinds AND (expires_at IS NULL OR expires_at > :now)"""
    rows = session.rows(statement, kinds=_KIND + "%", now=session.now)
    return {Place(kind.removeprefix(_KIND), key): value for kind, key, value in rows}


def expiring(session: Session) -> set[Place]:
    statement = "SELECT kind, key FROM shunter_records WHERE kind LIKE :kinds AND expires_at IS NOT NULL"
    return {Place(kind.removeprefix(_KIND), key) for kind, key in session.rows(statement, kinds=_KIND + "%")}


def rewrite(session: Session, place: Place, old: bytes, new: bytes) -> bool:
    """Change the value and keep its expiry. False if somebody has replaced or removed it."""
    statement = "UPDATE shunter_records SET value = :new WHERE kind = :kind AND key = :key AND value = :old"
    return session.run(statement, kind=place.kind, key=place.key, old=old, new=new) > 0


def audited(session: Session) -> dict[str, list[str]]:
    """For each subscription's name, the channels on which the audit shows it as standing, the latest last."""
    statement = """SELECT detail, channel, act FROM shunter_audit
                   WHERE act IN ('subscribe', 'unsubscribe') ORDER BY number"""
    standing: dict[str, list[str]] = {}
    for name, channel, act in session.rows(statement):
        others = [each for each in standing.get(name, ()) if each != channel]
        standing[name] = [*others, channel] if act == "subscribe" else others
    return standing
