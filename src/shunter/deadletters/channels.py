"""Looking after channels: moving, purging and deleting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from msgspec import Struct

from shunter.brokers.admission import channel_full, misfits
from shunter.brokers.port import Consumer
from shunter.brokers.registry import Brokers
from shunter.brokers.sql.store import revisions
from shunter.config.model import Channel
from shunter.deadletters import audit
from shunter.deadletters.finding import sql_brokers
from shunter.deadletters.in_table import Table
from shunter.deadletters.room import Room, length_of, stats_of
from shunter.deadletters.selection import Selection
from shunter.errors import BrokerError, SendError, UsageError
from shunter.message import Delivery, Hop, as_line
from shunter.outcomes import ACK, RELEASE, Forward, Settlement, add, forwarded
from shunter.runtime import pauses
from shunter.runtime.bell import Bell
from shunter.runtime.loops import MOVED

_BATCH = 1000
_BATCH_ACROSS = 100  # Few enough to be sent within a lease.


class Moved(Struct, frozen=True):
    moved: int
    left: int  # Leased, delayed, behind a dead letter, or not reached.
    stopped: str | None


def move(
    brokers: Brokers,
    source: str,
    to: str,
    progress: Callable[[int], object] | None = None,
    by: str | None = None,
) -> Moved:
    """Move what is ready, in order, and stop at a message that `to` refuses. `progress` gets the count so far."""
    if source == to:
        raise UsageError(f'"{source}" cannot be moved to itself. Name another channel.')
    for name in (source, to):
        brokers.channel(name)
        brokers.forget(name)
    mover = _Mover(brokers, brokers.sendable(source), brokers.sendable(to))
    if brokers.sendable(to).fifo and not mover.source.fifo and stats_of(brokers, mover.source).leased:
        raise UsageError(
            f'Some messages of "{source}" are leased, and the others would overtake them in "{to}". '
            "Stop its workers. If a move was killed, wait for the lease to end."
        )
    with audit.recording(brokers, "move", source, f"to {to}", by, lambda: f"{mover.moved:,} moved"):
        stopped = mover.run(progress or (lambda moved: None))
    return Moved(mover.moved, waiting_in(brokers, source), str(stopped) if stopped else None)


class _Mover:
    def __init__(self, brokers: Brokers, source: Channel, to: Channel) -> None:
        self.source = source
        self.moved = 0
        self._brokers = brokers
        self._to = to
        self._hop = as_line(Hop(source.name, MOVED, (), ""))
        self._atomic = brokers.of(source) is brokers.of(to) and brokers.of(to).forwards_atomically

    def run(self, progress: Callable[[int], object]) -> SendError | None:
        # Ending at today's count keeps senders, or a router that leads back, from making this endless.
        ready, began, bell = stats_of(self._brokers, self.source).ready, self._brokers.clock(), Bell()
        batch = _BATCH if self._atomic else _BATCH_ACROSS
        with closing(self._brokers.of(self.source).consume(self.source, bell.ring)) as consumer:
            while True:
                if deliveries := consumer.receive(
                    min(batch, ready - self.moved) if self.moved < ready else 1
                ):
                    if self.moved >= ready and not self._was_there(deliveries[0], began):
                        consumer.settle({RELEASE: deliveries})
                        return None
                    stopped = self._pass_on(consumer, deliveries)
                    progress(self.moved)
                    if stopped:
                        return stopped
                elif consumer.fetching():
                    bell.wait(0.025)
                else:
                    return None

    def _was_there(self, delivery: Delivery, began: float) -> bool:
        """SQS's count may be too low."""
        return delivery.timestamp < began and self._hop not in delivery.trail

    def _pass_on(self, consumer: Consumer, deliveries: Sequence[Delivery]) -> SendError | None:
        to, broker = self._to, self._brokers.of(self._to)
        errors: dict[int, SendError] = {**misfits(to, deliveries)}
        if (room := Room(self._brokers).take(to, len(deliveries))) < len(deliveries):
            errors.setdefault(room, channel_full(to))
        going = deliveries[: min(errors, default=None)]
        if going and not self._atomic:
            try:
                errors |= broker.send(to, [forwarded(delivery, self._hop) for delivery in going])
            except BaseException:
                with suppress(BrokerError):
                    consumer.settle({RELEASE: list(deliveries)})
                raise
        settlement: Settlement = {}
        sent = [delivery for index, delivery in enumerate(going) if index not in errors]
        add(settlement, Forward((to.name,), self._hop) if self._atomic else ACK, sent)
        add(
            settlement,
            RELEASE,
            [each for at, each in enumerate(deliveries) if at in errors or at >= len(going)],
        )
        lost = {delivery.ref for delivery in consumer.settle(settlement)}
        self.moved += sum(not (self._atomic and delivery.ref in lost) for delivery in sent)
        return errors[min(errors)] if errors else None


def purge(brokers: Brokers, name: str, by: str | None = None) -> int:
    """Erase the waiting messages, but not the dead letters, and return how many."""
    channel, result = brokers.channel(name), "failed"
    with audit.recording(brokers, "purge", name, "", by, lambda: result):
        erased = brokers.of(channel).purge(channel)
        result = f"{erased:,} erased"
    return erased


def delete(brokers: Brokers, name: str, by: str | None = None) -> None:
    """Erase the channel with its messages, its dead letters, and the history and earlier bodies recorded there."""
    channel, result = brokers.channel(name), "failed"
    with audit.recording(brokers, "delete", name, "", by, lambda: result):
        brokers.of(channel).delete(channel)
        brokers.forget(name)
        if name in pauses.paused(brokers):
            pauses.resume(brokers, name)
        for broker in sql_brokers(brokers):
            revisions.erase_channel(broker.database, name)
            collected = Table(brokers, broker, name).hold(Selection())
            while letters := collected.take(_BATCH):
                collected.erase(letters)
        result = "deleted"


def waiting_in(brokers: Brokers, name: str) -> int:
    return length_of(brokers, brokers.channel(name))
