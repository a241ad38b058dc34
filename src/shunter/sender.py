"""Hand parcels to a channel's broker, and tell the sender exactly what was confirmed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from shunter.brokers.registry import Brokers
from shunter.errors import Refused, SendError
from shunter.message import Parcel
from shunter.parcels import Duration, delay_for

_BATCH_COUNT = 2000
_BATCH_BYTES = 8 * 1024 * 1024
_LONGEST_WAIT = 0.1  # For its batch to fill, if a message has a ttl.


class Sender:
    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers

    def deliver(self, name: str, parcels: Sequence[Parcel], delay: Duration | None) -> dict[int, SendError]:
        """The error of each parcel that was not confirmed, by index."""
        channel = self._brokers.admitting(self._brokers.sendable(name), parcels)
        wait = 0.0 if delay is None else delay_for(channel, delay)
        errors = self._brokers.of(channel).send(channel, parcels, delay=wait)
        if errors and any(isinstance(error, Refused) for error in errors.values()):
            self._brokers.forget(name)
        return errors

    def send_within(
        self, connection: object, name: str, parcels: Sequence[Parcel], delay: Duration | None
    ) -> list[str]:
        channel = self._brokers.declared(name)  # Declaring it here might wait for the caller's own lock.
        self._brokers.of(channel).send_within(connection, channel, parcels, delay_for(channel, delay))
        return [parcel.id for parcel in parcels]

    def send_many(self, name: str, stream: Iterable[Parcel], delay: Duration | None) -> list[str]:
        batcher = _Batcher(partial(self.deliver, name, delay=delay))
        try:
            batcher.send(stream)
        except SendError as error:
            error.confirmed = batcher.confirmed
            raise
        return batcher.confirmed


class _Batcher:
    """Sends a stream in order, a batch at a time, and stops after the first batch with an error.

    The stream is read on the caller's thread, where it may block for long. So messages with a ttl
    are also sent from a second thread, lest they expire while their batch fills.
    """

    def __init__(self, deliver: Callable[[list[Parcel]], dict[int, SendError]]) -> None:
        self.confirmed: list[str] = []
        self._deliver = deliver
        self._waiting: list[Parcel] = []
        self._sending = threading.Lock()
        self._ended = threading.Event()
        self._error: BaseException | None = None

    def send(self, stream: Iterable[Parcel]) -> None:
        stream = iter(stream)
        if (first := next(stream, None)) is None:
            return
        timer = (
            None if first.ttl is None else self._start_timer(min(max(first.ttl / 10, 0.001), _LONGEST_WAIT))
        )
        waiting, size = self._waiting, 0
        try:
            for parcel in chain([first], stream):
                waiting.append(parcel)
                size += len(parcel.body)
                if len(waiting) >= _BATCH_COUNT or size >= _BATCH_BYTES or self._error:
                    self._flush()
                    size = 0
            self._flush()
        finally:
            if timer:
                self._ended.set()
                timer.join()

    def _start_timer(self, seconds: float) -> threading.Thread:
        def flush_often() -> None:
            with suppress(BaseException):  # The caller's next flush raises it.
                while not self._ended.wait(seconds):
                    self._flush()

        timer = threading.Thread(target=flush_often, name="shunter-send-many", daemon=True)
        timer.start()
        return timer

    def _flush(self) -> None:
        with self._sending:
            if self._error:
                raise self._error
            if not (batch := self._waiting[:]):
                return
            del self._waiting[: len(batch)]
            try:
                errors = self._deliver(batch)
                self.confirmed += [parcel.id for index, parcel in enumerate(batch) if index not in errors]
                if errors:
                    raise errors[min(errors)]
            except BaseException as error:
                self._error = error
                raise
