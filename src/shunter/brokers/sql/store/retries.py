"""The messages of a channel that have been tried again and again, and are still not dead."""

from __future__ import annotations

from typing import NamedTuple

from shunter.brokers.sql.database import Database
from shunter.brokers.sql.schema import OPEN, PARKED
from shunter.message import Parcel

# Workers ask this all day, so it reads only the front of each line. Every retry passes there before its turn.
_LOOK = 5000
_FRONTS = " UNION ALL ".join(
    f"""SELECT * FROM (
        SELECT message, attempt FROM shunter_deliveries
        WHERE channel = :channel AND state = {state} AND visible_at {due} :now ORDER BY visible_at LIMIT :look
    ) AS front"""
    for state in (OPEN, PARKED)
    for due in ("<=", ">")
)
_MOST_TRIED = f"""
    SELECT message.id, worst.attempt - 1 FROM (
        SELECT message, attempt FROM ({_FRONTS}) AS fronts WHERE attempt > 1 ORDER BY attempt DESC LIMIT 1
    ) AS worst JOIN shunter_messages AS message ON message.message = worst.message"""

_NOTED = f"""
    SELECT message.id, oldest.failures FROM (
        SELECT * FROM (
            SELECT ref, message, failures FROM shunter_deliveries
            WHERE channel = :channel AND state = {PARKED} ORDER BY visible_at LIMIT :look
        ) AS front WHERE failures LIKE :twice ORDER BY ref LIMIT 20
    ) AS oldest JOIN shunter_messages AS message ON message.message = oldest.message"""


class Retried(NamedTuple):
    id: str
    failures: int


def most_tried(database: Database, channel: str) -> Retried | None:
    with database.read() as session:
        found = session.rows(_MOST_TRIED, channel=channel, now=session.now, look=_LOOK)
    return Retried(*found[0]) if found else None


def with_notes(database: Database, channel: str, words: str) -> list[Parcel]:
    """The ids and failures of the oldest delayed messages whose failures have these words twice."""
    with database.read() as session:
        found = session.rows(_NOTED, channel=channel, look=_LOOK, twice=f"%{words}%{words}%")
    return [Parcel(id, b"", failures=failures) for id, failures in found]
