"""A forward that no single transaction can cover: send, see it confirmed, then acknowledge."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from shunter.brokers.admission import death_by
from shunter.brokers.port import SEND_TIMEOUT, Broker
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.errors import BrokerError, Refused, SendError, UnknownChannel
from shunter.message import Delivery, Parcel
from shunter.outcomes import ACK, Dead, Forward, Requeue, Settlement, add, forwarded

log = logging.getLogger("shunter")

# Another broker that is down delays this router's other messages by so much, and then is left alone a while.
_BRIDGE_TIMEOUT = 5.0
_SHORTEST_REST = 1.0
_LONGEST_REST = 30.0

_Copies = list[tuple[Delivery, Parcel]]


class Forwarder:
    def __init__(self, source: Channel, brokers: Brokers) -> None:
        self._brokers = brokers
        self._home = brokers.of(source)
        self._senders = ThreadPoolExecutor(8, "shunter-forward")
        self._resting: dict[Broker, tuple[float, float]] = {}  # Until when, and how long that was.
        self._buried: list[int] = []

    def carry(self, settlement: Settlement) -> int:
        """Replace each forward that the source's broker cannot do by itself. Return how many copies died."""
        copies: dict[str, _Copies] = {}
        carried: dict[Forward, list[Delivery]] = {}
        for outcome in list(settlement):
            if isinstance(outcome, Forward) and not self._is_atomic(outcome):
                deliveries = carried[outcome] = settlement.pop(outcome)
                pairs = [(delivery, forwarded(delivery, outcome.hop)) for delivery in deliveries]
                for name in outcome.to:
                    copies.setdefault(name, []).extend(pairs)
        if not carried:
            return 0
        self._buried.clear()
        each = map if len(copies) < 2 else self._senders.map
        owed: dict[int, dict[str, SendError]] = {}
        for name, failures in zip(copies, each(self._deliver, copies, copies.values()), strict=True):
            for delivery, error in failures:
                owed.setdefault(id(delivery), {})[name] = error
        for forward, deliveries in carried.items():
            add(settlement, ACK, [delivery for delivery in deliveries if id(delivery) not in owed])
            for delivery in deliveries if owed else ():
                if errors := owed.get(id(delivery)):
                    add(settlement, self._still_owing(errors, forward.hop), [delivery])
        return len(self._buried)

    def close(self) -> None:
        self._senders.shutdown(wait=False)

    def _is_atomic(self, forward: Forward) -> bool:
        home = self._home
        return home.forwards_atomically and all(
            self._brokers.of(self._brokers.located(to)) is home for to in forward.to
        )

    def _deliver(self, name: str, copies: _Copies) -> list[tuple[Delivery, SendError]]:
        """The copies that are neither in the channel nor among its dead letters."""
        channel = self._brokers.located(name)
        broker = self._brokers.of(channel)
        until, rest = self._resting.get(broker, (0.0, 0.0))
        if monotonic() < until:
            down = BrokerError(f"{broker.title} is down")
            return [(delivery, down) for delivery, _ in copies]
        errors = self._send(broker, channel, [parcel for _, parcel in copies])
        if outage := next((error for error in errors.values() if not isinstance(error, Refused)), None):
            rest = min(max(2 * rest, _SHORTEST_REST), _LONGEST_REST)
            self._resting[broker] = monotonic() + rest, rest
            log.warning('copies for "%s" wait, and are tried again in %g s: %s', name, rest, outage)
        else:
            self._resting.pop(broker, None)
        return [(copies[at][0], error) for at, error in errors.items()]

    def _send(self, broker: Broker, channel: Channel, parcels: list[Parcel]) -> dict[int, SendError]:
        errors: dict[int, SendError]
        try:
            channel = self._brokers.admitting(self._current(channel), parcels)
            errors = broker.send(
                channel, parcels, timeout=SEND_TIMEOUT if broker is self._home else _BRIDGE_TIMEOUT
            )
        except (BrokerError, UnknownChannel) as error:
            errors = dict.fromkeys(range(len(parcels)), error)
        if any(isinstance(error, UnknownChannel) for error in errors.values()) and self._has_moved(channel):
            return dict.fromkeys(errors, BrokerError(f'"{channel.name}" has a new queue'))
        refused: dict[Dead, list[int]] = {}
        for at, refusal in errors.items():
            if isinstance(refusal, Refused):
                refused.setdefault(death_by(refusal), []).append(at)
        for death, places in refused.items():
            try:
                broker.bury(channel, [parcels[at] for at in places], death)
            except SendError as error:
                errors.update(dict.fromkeys(places, error))
            else:
                log.warning('%d dead in "%s" (%s): %s', len(places), channel.name, death.reason, death.detail)
                self._buried.extend(places)
                for at in places:
                    del errors[at]
        return errors

    def _current(self, channel: Channel) -> Channel:
        if channel.name in self._brokers.config.channels or channel.broker:
            return self._brokers.in_force([channel])[0]
        return self._brokers.sendable(channel.name)

    def _has_moved(self, channel: Channel) -> bool:
        """Whether `apply` has given the channel another queue since its settings were read."""
        self._brokers.forget(channel.name)
        try:
            now = self._brokers.in_force([channel])[0]
        except BrokerError:
            return True
        return (now.fifo, now.queue) != (channel.fifo, channel.queue)

    def _still_owing(self, errors: dict[str, SendError], hop: str) -> Dead | Requeue:
        """Only the destinations that lack a copy are kept, so that no other gets a second one."""
        remaining = (*errors, hop) if hop else tuple(errors)
        refusals = [error for error in errors.values() if isinstance(error, Refused)]
        if len(refusals) == len(errors):
            # Not even the destination's dead letters can hold it, so it dies where it is.
            cause = f"refused by {', '.join(errors)}"
            return Dead(refusals[0].reason, cause, str(refusals[0]), remaining=remaining)
        longest = max((rest for _, rest in self._resting.values()), default=_SHORTEST_REST)
        return Requeue(longest, remaining=remaining)
