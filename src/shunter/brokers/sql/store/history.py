"""Routers' decisions, each with its message, for as long as the router's `history` says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from shunter.brokers.sql.rows import envelopes, parcel_fields
from shunter.brokers.sql.store.paging import Source, erase_where
from shunter.message import Delivery, Parcel
from shunter.outcomes import Ack, Dead, Forward, Outcome, Requeue, unknown_outcome

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker

_DECISIONS = Source(
    "shunter_history", "number", "body, id, envelope, 1, NULL, trail, '', 0, NULL, channel, at, outcome"
)


class Decision(Struct, frozen=True):
    """What a router did with a message from `channel`. Neither `to` nor `dead` means that it was dropped."""

    message: Parcel
    channel: str
    at: float
    to: tuple[str, ...]
    dead: str | None


class History:
    def __init__(self, store: SqlBroker) -> None:
        self._database = store.database

    def record(self, deliveries: Sequence[Delivery], outcome: Outcome, keep_seconds: float) -> None:
        to: tuple[str, ...] = ()
        hop, dead = "", None
        if isinstance(outcome, Forward):
            to, hop = outcome.to, outcome.hop
        elif isinstance(outcome, Dead):
            dead = outcome.reason
        elif isinstance(outcome, Requeue):
            return  # Nothing is decided yet, and a row would read as a drop.
        elif not isinstance(outcome, Ack):
            unknown_outcome(outcome)
        verdict = msgspec.json.encode((to, dead)).decode()
        columns = {
            "id": [delivery.id for delivery in deliveries],
            "channel": [delivery.channel for delivery in deliveries],
            "envelope": envelopes(deliveries),
            "trail": [delivery.trail + hop for delivery in deliveries],
        }
        with self._database.write() as session:
            session.insert(
                "shunter_history",
                {**columns, "body": [delivery.body for delivery in deliveries]},
                at=session.now,
                expires_at=session.now + keep_seconds,
                outcome=verdict,
            )

    def read(self, channel: str | None = None, id: str | None = None) -> Iterator[Decision]:
        """Oldest first. What has expired is never shown, even before it is pruned."""
        given = {name: value for name, value in {"channel": channel, "id": id}.items() if value is not None}
        tests = "".join(f" AND {name} = :{name}" for name in given)
        where = f"FROM shunter_history WHERE expires_at + 0 > :now{tests}"
        for page, _ in _DECISIONS.pages(self._database, where, **given):
            for row in page:
                to, dead = msgspec.json.decode(row[11])
                yield Decision(Parcel(*parcel_fields(row)), row[9], row[10], tuple(to), dead)

    def prune(self) -> int:
        """Erase what has expired, and return how many decisions that was."""
        return erase_where(self._database, "shunter_history", "expires_at <= :now")
