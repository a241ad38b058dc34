"""Where each kind of copy goes: to a channel's queue, a wait queue or the dead-letter queue."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from shunter.brokers.admission import misfits, missing_queue
from shunter.brokers.port import SEND_TIMEOUT
from shunter.brokers.rabbitmq.codec import NO_WAIT, Outgoing, Wait, encode, encode_anyhow
from shunter.brokers.rabbitmq.delays import backoff_route, delay_route
from shunter.brokers.rabbitmq.publisher import Publisher
from shunter.brokers.rabbitmq.topology import Topology, dead_queue_of, queue_of
from shunter.config.model import Channel
from shunter.errors import BrokerError, ChannelFull, SendError, UnknownChannel, Unsupported
from shunter.message import Delivery, Parcel
from shunter.outcomes import Dead, died

T = TypeVar("T")
Errors = dict[int, SendError]
Copy = tuple[Delivery, float | None, float | None]

LONGEST_DELAY = 3649 * 86400.0  # An `expiration` must be under ten years.


class Sender:
    def __init__(self, publisher: Publisher, topology: Topology) -> None:
        self._publisher = publisher
        self._topology = topology

    def send(self, channel: Channel, parcels: Sequence[Parcel], delay: float, timeout: float) -> Errors:
        errors: Errors = {**misfits(channel, parcels)}
        fitting = (
            [parcel for index, parcel in enumerate(parcels) if index not in errors] if errors else parcels
        )
        if not fitting:
            return errors
        entered = time.time() + delay

        def encoded(parcel: Parcel, frame_max: int, wait: Wait = NO_WAIT) -> Outgoing:
            return encode(parcel, frame_max, entered, wait, fifo=channel.fifo)

        if delay:
            failed = self._send_later(channel, fitting, encoded, delay, timeout)
        else:
            failed = self._publisher.publish(queue_of(channel), fitting, encoded, timeout, channel.fifo)
        return errors | _renumbered(failed, len(parcels), errors) if errors else failed

    def put_back(
        self,
        channel: Channel,
        copies: Sequence[Copy],
        delay: float = 0.0,
        awaited: bool = True,
    ) -> Errors:
        """Publish the successors of deliveries, each with when it entered the channel and when it is due."""
        delay = min(delay, LONGEST_DELAY)

        def encoded(copy: Copy, frame_max: int, wait: Wait = NO_WAIT) -> Outgoing:
            return encode_anyhow(copy[0], frame_max, copy[1], wait, copy[0].lost, copy[2])

        if delay:
            return self._wait(channel, copies, encoded, delay, awaited, SEND_TIMEOUT)
        errors = self._publisher.publish(queue_of(channel), copies, encoded, SEND_TIMEOUT)
        full = [index for index, error in errors.items() if isinstance(error, ChannelFull)]
        if full and self._topology.create:
            # These were admitted once. A wait queue keeps offering them until there is room.
            failed = self.put_back(channel, [copies[index] for index in full], 0.25, awaited)
            errors = {index: error for index, error in errors.items() if not isinstance(error, ChannelFull)}
            errors |= {full[index]: error for index, error in failed.items()}
        return errors

    def bury(self, channel: Channel, parcels: Sequence[Parcel], outcome: Dead) -> Errors:
        now = time.time()

        def encoded(parcel: Parcel, frame_max: int) -> Outgoing:
            return encode_anyhow(died(parcel, channel.name, outcome, now), frame_max, None)

        def remake() -> None:
            self._topology.remake_dead_queue(channel)

        return self._publish_or_remake(dead_queue_of(channel), parcels, encoded, remake, SEND_TIMEOUT)

    def _send_later(
        self,
        channel: Channel,
        parcels: Sequence[Parcel],
        encoded: Callable[[Parcel, int, Wait], Outgoing],
        delay: float,
        timeout: float,
    ) -> Errors:
        if channel.fifo:
            raise Unsupported(f'"{channel.name}" is a FIFO channel, and a delay would break its order.')
        if not self._topology.create:
            raise Unsupported('A delay on RabbitMQ needs a wait queue of its own, and "create" is false.')
        if not 0 < delay <= LONGEST_DELAY:
            raise Unsupported("RabbitMQ takes delays of less than ten years.")
        try:
            if self._topology.count(queue_of(channel)) is None:
                return dict.fromkeys(range(len(parcels)), missing_queue(channel.name))
        except BrokerError as error:
            return dict.fromkeys(range(len(parcels)), error)
        return self._wait(channel, parcels, encoded, delay, False, timeout)

    def _wait(
        self,
        channel: Channel,
        items: Sequence[T],
        encoded: Callable[[T, int, Wait], Outgoing],
        delay: float,
        awaited: bool,
        timeout: float,
    ) -> Errors:
        start = time.monotonic()
        route = (backoff_route if awaited else delay_route)(queue_of(channel), delay)
        try:
            self._topology.make_route(channel, route)
        except SendError as error:
            return dict.fromkeys(range(len(items)), _before_sending(error))
        # Part of the delay may have gone on making its queues.
        stop, end = route.entry(time.monotonic() - start)
        headers = route.headers

        def waiting(item: T, frame_max: int) -> Outgoing:
            return encoded(item, frame_max, Wait(max(start + end - time.monotonic(), 0.001), headers))

        def remake() -> None:
            self._topology.make_route(channel, route, again=True)

        return self._publish_or_remake(stop.queue, items, waiting, remake, timeout)

    def _publish_or_remake(
        self,
        queue: str,
        items: Sequence[T],
        encoded: Callable[[T, int], Outgoing],
        remake: Callable[[], None],
        timeout: float,
    ) -> Errors:
        """Publish to one of our side queues, which somebody may have deleted."""
        errors = self._publisher.publish(queue, items, encoded, timeout)
        returned = [index for index, error in errors.items() if isinstance(error, UnknownChannel)]
        if not returned or not self._topology.create:
            return errors
        try:
            remake()
        except SendError as error:
            return errors | dict.fromkeys(returned, _before_sending(error))
        failed = self._publisher.publish(queue, [items[index] for index in returned], encoded, timeout)
        others = {index: error for index, error in errors.items() if not isinstance(error, UnknownChannel)}
        return others | {returned[index]: error for index, error in failed.items()}


def _before_sending(error: SendError) -> SendError:
    """Whatever is unknown about the catalog or a queue, no message has been stored."""
    return BrokerError(str(error)) if isinstance(error, BrokerError) else error


def _renumbered(failed: Errors, total: int, left_out: Errors) -> Errors:
    positions = [index for index in range(total) if index not in left_out]
    return {positions[index]: error for index, error in failed.items()}


def raise_first(errors: Errors, what: str) -> None:
    """A copy that has no other place to go is never refused for good: its source stays until it fits."""
    for error in errors.values():
        unknown = isinstance(error, BrokerError) and error.outcome_unknown
        raise BrokerError(f"Cannot {what}. {error}", outcome_unknown=unknown) from error
