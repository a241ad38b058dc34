"""Carrying out outcomes. Only the token decides whether a lease still counts, never the clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shunter.brokers import admission
from shunter.brokers.sql import bodies, channels, dead_letters, entering, groups, leases, pages
from shunter.brokers.sql.database import Session
from shunter.brokers.sql.rows import lane, remaining_text
from shunter.brokers.sql.schema import FOLLOWING, OPEN, PARKED
from shunter.config.model import Channel
from shunter.errors import Refused
from shunter.message import DeadLetter, Delivery
from shunter.outcomes import (
    ACK,
    Ack,
    Dead,
    Forward,
    Requeue,
    Settlement,
    died,
    forwarded,
    requeued,
    unknown_outcome,
)

_LEASED = "ref IN :refs AND token = :token"
# A handler may have started on a message whose lease has run out, and then its ttl no longer counts.
_EXPIRED = "expires_at <= :now AND token IS NULL AND attempt = 1 AND lost = 0"
_MOVE = f"""
    UPDATE shunter_deliveries
    SET channel = :to, state = :state, visible_at = :now, position = :position, trail = trail || :hop,
        token = NULL, attempt = 1, lost = 0, remaining = NULL,
        expires_at = CASE WHEN :latest < ends_at THEN :latest ELSE coalesce(ends_at, :latest) END
    WHERE {_LEASED}"""
_REQUEUE = f"""
    UPDATE shunter_deliveries
    SET state = :state, visible_at = :at, token = NULL, expires_at = CASE :started WHEN 0 THEN expires_at END,
        attempt = :attempt, lost = :lost, failures = :failures, remaining = :remaining
    WHERE {_LEASED}"""


class LeaseLost(Exception):
    """Part of a settlement was no longer ours. The transaction must be rolled back."""


def settle(session: Session, source: str, settlement: Settlement) -> list[DeadLetter]:
    """Carry out all of it, or raise `LeaseLost`. Return the copies that their destinations refused."""
    names = {name for outcome in settlement if isinstance(outcome, Forward) for name in outcome.to}
    settler = _Settler(session, source, channels.hold(session, {source, *names}))
    for outcome, deliveries in settlement.items():
        if not deliveries:
            continue
        if isinstance(outcome, Requeue):
            settler.requeue(deliveries, outcome)
        elif isinstance(outcome, Dead):
            settler.bury(deliveries, outcome)
        elif isinstance(outcome, Forward):
            settler.forward(deliveries, outcome)
        elif isinstance(outcome, Ack):
            settler.acknowledge(deliveries)
        else:
            unknown_outcome(outcome)
    settler.finish()
    return settler.refused


def acknowledge(session: Session, delivery: Delivery) -> bool:
    """False, with nothing changed, if the lease is lost."""
    try:
        settle(session, delivery.channel, {ACK: [delivery]})
    except LeaseLost:
        return False
    return True


def still_held(session: Session, source: str, settlement: Settlement) -> tuple[Settlement, list[Delivery]]:
    """The part of a settlement that is still ours, locked, and the deliveries that are not."""
    names = {name for outcome in settlement if isinstance(outcome, Forward) for name in outcome.to}
    channels.hold(session, {source, *names})
    leased = set(
        session.rows(
            "SELECT ref, token FROM shunter_deliveries WHERE ref IN :refs ORDER BY ref FOR UPDATE",
            refs=[delivery.ref for deliveries in settlement.values() for delivery in deliveries],
        )
    )
    held: Settlement = defaultdict(list)
    lost = []
    for outcome, deliveries in settlement.items():
        for delivery in deliveries:
            if (lease := (delivery.ref, delivery.token[0])) in leased:
                leased.remove(lease)
                held[outcome].append(delivery)
            else:
                lost.append(delivery)
    return held, lost


def expire(session: Session, name: str, limit: int) -> int:
    """Make dead letters of a channel's expired messages, but for those that a handler may have started on."""
    stored = channels.hold(session, [name])
    chosen = (
        f"{_EXPIRED} AND channel || '' = :channel ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED"
    )
    found = pages.read(session, chosen, name, limit, None, now=session.now)
    if found:
        settler = _Settler(session, name, stored)
        settler.bury(found, admission.EXPIRED, "ref IN :refs")
        settler.finish()
    return len(found)


def channels_with_expired(session: Session, limit: int) -> set[str]:
    statement = f"SELECT channel FROM shunter_deliveries WHERE {_EXPIRED} ORDER BY expires_at LIMIT :limit"
    return {name for (name,) in session.rows(statement, now=session.now, limit=limit)}


def _messages(deliveries: Sequence[Delivery]) -> list[int]:
    return [delivery.token[1] for delivery in deliveries]


class _Settler:
    def __init__(self, session: Session, source: str, stored: dict[str, Channel]) -> None:
        self.refused: list[DeadLetter] = []
        self._session = session
        self._source = source
        self._stored = stored
        self._left: list[Delivery] = []
        self._dropped: list[int] = []
        self._added: list[int] = []

    def finish(self) -> None:
        bodies.recount(self._session, dropped=self._dropped, added=self._added)
        if source := self._stored.get(self._source):
            channels.tally(self._session, source, -len(self._left))
            if source.fifo:
                groups.promote(self._session, source.name, [lane(delivery) for delivery in self._left])

    def acknowledge(self, deliveries: list[Delivery]) -> None:
        self._change(f"DELETE FROM shunter_deliveries WHERE {_LEASED}", deliveries)
        self._left += deliveries
        self._dropped += _messages(deliveries)

    def requeue(self, deliveries: list[Delivery], outcome: Requeue) -> None:
        now = self._session.now
        alike = defaultdict(list)
        for delivery in deliveries:
            again = requeued(delivery, outcome, now)
            alike[again.attempt, again.lost, again.failures, again.remaining].append(delivery)
        for (attempt, lost, failures, remaining), some in alike.items():
            self._change(
                _REQUEUE,
                some,
                state=OPEN if outcome.awaited else PARKED,
                # What is only given back returns to the front, where it was.
                at=now + outcome.after if outcome.after else min(each.token[2] for each in some),
                started=int(outcome.follows_a_start),
                attempt=attempt,
                lost=lost,
                failures=failures,
                remaining=remaining_text(remaining),
            )
        self._session.woken.add(self._source)

    def bury(self, deliveries: list[Delivery], outcome: Dead, where: str = _LEASED) -> None:
        session = self._session
        statement = f"DELETE FROM shunter_deliveries WHERE {where} RETURNING ref, position"
        positions: dict[Any, Any] = {}
        for token, refs in leases.refs_by_token(deliveries).items():
            positions.update(session.rows(statement, refs=refs, token=token))
        if len(positions) != len(deliveries):
            raise LeaseLost
        letters = [died(delivery, self._source, outcome, session.now) for delivery in deliveries]
        left: list[Any] = [(delivery.ref, positions[delivery.ref]) for delivery in deliveries]
        dead_letters.bury(session, self._stored.get(self._source), letters, _messages(deliveries), left)
        self._left += deliveries

    def forward(self, deliveries: list[Delivery], outcome: Forward) -> None:
        *others, last = dict.fromkeys(outcome.to)
        for name in others:
            self._copy(deliveries, name, outcome.hop)
        channel = self._stored.get(last)
        if channel is None or entering.refusals(self._session, channel, deliveries):
            self._copy(deliveries, last, outcome.hop)
            self.acknowledge(deliveries)
        else:
            self._move(deliveries, channel, outcome.hop)

    def _move(self, deliveries: list[Delivery], channel: Channel, hop: str) -> None:
        session = self._session
        self._change(
            _MOVE,
            deliveries,
            to=channel.name,
            state=FOLLOWING if channel.fifo else OPEN,
            position=session.new_refs(1)[0] if channel.fifo else None,
            now=session.now,
            latest=None if channel.ttl is None else session.now + channel.ttl,
            hop=hop,
        )
        self._left += deliveries
        if channel.fifo:
            groups.promote(session, channel.name, [lane(delivery) for delivery in deliveries])
        channels.tally(session, channel, len(deliveries))
        session.woken.add(channel.name)

    def _copy(self, deliveries: list[Delivery], name: str, hop: str) -> None:
        session = self._session
        copies = [forwarded(delivery, hop) for delivery in deliveries]
        messages = _messages(deliveries)
        self._added += messages
        refused: dict[int, Refused]
        if channel := self._stored.get(name):
            refused = entering.refusals(session, channel, copies)
            fit = [index for index in range(len(copies)) if index not in refused]
            entering.enter(session, channel, [copies[i] for i in fit], [messages[i] for i in fit])
        else:
            refused = dict.fromkeys(range(len(copies)), admission.unknown_channel(name))
        unfit = sorted(refused)
        letters = [died(copies[i], name, admission.death_by(refused[i]), session.now) for i in unfit]
        dead_letters.bury(session, channel, letters, [messages[i] for i in unfit])
        self.refused += letters

    def _change(self, statement: str, deliveries: list[Delivery], **parameters: Any) -> None:
        for token, refs in leases.refs_by_token(deliveries).items():
            if self._session.run(statement, refs=refs, token=token, **parameters) != len(refs):
                raise LeaseLost
