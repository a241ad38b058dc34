"""Bringing dead letters back, a batch at a time."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from shunter.brokers.admission import channel_full, misfits
from shunter.brokers.registry import Brokers
from shunter.brokers.sql.broker import SqlBroker
from shunter.config.model import Channel
from shunter.deadletters.balance import Balance
from shunter.deadletters.canary import Canaries
from shunter.deadletters.finding import locate
from shunter.deadletters.forecast import Forecast, Routes
from shunter.deadletters.home import Hold, Home
from shunter.deadletters.room import Room
from shunter.deadletters.story import failures_after_death
from shunter.errors import BrokerError, Refused
from shunter.message import DeadLetter, Parcel
from shunter.outcomes import MAX_CAUSE, storable
from shunter.parcels import encode_body

Correction: TypeAlias = Callable[[DeadLetter], object]

_BATCH = 1000
_BATCH_ACROSS = 200  # What a kill may repeat.
_MAX_REFUSALS = 20
_NO_SOURCE = "It does not say which queue it came from. Name one with --to."
_BEHIND = "An earlier message of its group was refused, and it may not overtake."
_MAY_REPEAT = (
    f"This redrive cannot be one transaction. If it is killed, up to {_BATCH_ACROSS} messages may be sent "
    "twice; none is lost."
)


class Batch(NamedTuple):
    """Letters that are bound for one channel, and what each is to become."""

    to: Channel
    letters: list[DeadLetter]
    parcels: list[Parcel]


class Redrive:
    def __init__(
        self, brokers: Brokers, holds: Sequence[tuple[Home, Hold]], to: str | None, correct: Correction | None
    ) -> None:
        self.notes: list[str] = []
        self._brokers = brokers
        self._holds = holds
        self._to = to
        self._correct = correct
        self._channels: dict[str, Channel | None] = {}
        self._stuck: set[tuple[str, str | None]] = set()  # FIFO groups with a refused letter.
        self._refusals: Counter[str] = Counter()
        self._forecast: Counter[str] = Counter()
        self._redriven = self._corrected = self._gone = 0
        self._stopped: str | None = None
        self._dry = False

    @property
    def balance(self) -> Balance:
        holds = [hold for _, hold in self._holds]
        selected, gone = sum(hold.selected for hold in holds), self._gone + sum(hold.gone for hold in holds)
        refused = self._refusals.total()
        return Balance(
            selected,
            self._redriven,
            self._corrected,
            refused,
            gone,
            selected - self._redriven - refused - gone,
            dict(self._refusals.most_common()),
            dict(self._forecast.most_common()),
            self._stopped or next(filter(None, (hold.unfinished for hold in holds)), None),
            list(dict.fromkeys(self.notes)),
            self._dry,
        )

    def preview(self) -> Iterator[Forecast]:
        self._dry = True
        room = Room(self._brokers)
        routes = Routes(self._brokers, room)
        for home, hold in self._holds:
            while letters := hold.take(_BATCH):
                refused: list[tuple[DeadLetter, str]] = []
                forecasts = {}
                for to, fit, parcels in self._prepare(home, letters, room, refused):
                    for letter, fates in zip(fit, routes.fates(to.name, parcels), strict=True):
                        self._forecast.update(fates)
                        forecasts[letter.ref] = Forecast(letter, to.name, fates)
                for letter, why in refused:
                    forecasts[letter.ref] = Forecast(letter, self._to or letter.channel, (f"refused: {why}",))
                yield from (forecasts[letter.ref] for letter in letters)

    def run(
        self,
        by: str,
        rate: float | None,
        canary: int | None,
        wait: float,
        progress: Callable[[Balance], object],
    ) -> None:
        canaries = Canaries(self._brokers)
        due = time.monotonic()
        try:
            for home, hold in self._holds:
                size = _BATCH if self._is_atomic(home) else _BATCH_ACROSS
                size = size if rate is None else max(1, int(min(size, rate / 10)))
                while True:
                    if canary and canaries.count >= canary:
                        canary, self._stopped = None, canaries.verdict(wait)
                        if self._stopped:
                            return
                    if not (letters := hold.take(min(size, canary - canaries.count) if canary else size)):
                        break
                    if rate is not None:
                        # Time lost to a slow batch is not made up for, which would exceed the rate.
                        time.sleep(max(0.0, due - time.monotonic()))
                        due = max(due, time.monotonic() - 0.01) + len(letters) / rate
                    for batch in self._prepare(home, letters, Room(self._brokers), []):
                        for letter in self._send(hold, batch, by):
                            if canary:
                                canaries.add(letter, batch.to.name)
                    progress(self.balance)
            if canary and canaries.count:
                self._stopped = canaries.verdict(wait)
        except BrokerError as error:
            self._stopped = str(error)
            if error.outcome_unknown:
                self.notes.append("The outcome of the last batch is unknown. Look before you run it again.")

    def _prepare(
        self, home: Home, letters: list[DeadLetter], room: Room, refused: list[tuple[DeadLetter, str]]
    ) -> Iterator[Batch]:
        """Sort out those that can go. Only a foreign queue holds letters of several channels."""
        now = self._brokers.clock()
        for source, alike in groupby(letters, lambda letter: letter.channel):
            name, run = self._to or source, list(alike)
            to = self._channel(name)
            if to is None or home.is_dead_queue(name):
                why = _NO_SOURCE if to else home.missing(name)
                refused += [self._refuse(letter, None, why) for letter in run]
                continue
            parcels = [revived(letter, name == source, now) for letter in run]
            problems = self._apply_correction(run, parcels) if self._correct else {}
            problems = {index: str(error) for index, error in misfits(to, parcels).items()} | problems
            if problems or self._stuck:
                batch = Batch(to, [], [])
                for index, letter in enumerate(run):
                    if index in problems or (name, letter.group) in self._stuck:
                        refused.append(self._refuse(letter, to, problems.get(index, _BEHIND)))
                    else:
                        batch.letters.append(letter)
                        batch.parcels.append(parcels[index])
                run, parcels = batch.letters, batch.parcels
            batch = self._what_fits(home, Batch(to, run, parcels), room, refused)
            if batch.letters:
                self._warn(home, source, to)
                yield batch

    def _what_fits(
        self, home: Home, batch: Batch, room: Room, refused: list[tuple[DeadLetter, str]]
    ) -> Batch:
        to, letters, parcels = batch
        if (free := room.take(to, len(letters))) == len(letters):
            return batch
        heads = home.heads(to, letters[free:])
        fitting = Batch(to, letters[:free], parcels[:free])
        for letter, parcel in zip(letters[free:], parcels[free:], strict=True):
            if letter.ref in heads:
                fitting.letters.append(letter)
                fitting.parcels.append(parcel)
            else:
                refused.append(self._refuse(letter, to, str(channel_full(to))))
        return fitting

    def _apply_correction(self, letters: list[DeadLetter], parcels: list[Parcel]) -> dict[int, str]:
        assert self._correct is not None
        problems = {}
        for index, letter in enumerate(letters):
            try:
                body = self._correct(letter)
                if body is None or (encoded := encode_body(body)) == letter.body:
                    continue
                if not encoded:
                    problems[index] = (
                        "The correction returned an empty body. Return None to leave it as it is."
                    )
                else:
                    parcels[index] = replace(parcels[index], body=encoded)
            except Exception as error:
                problems[index] = f"The correction raised {type(error).__name__}: {error}"
        return problems

    def _send(self, hold: Hold, batch: Batch, by: str) -> list[DeadLetter]:
        """Return the letters that have moved."""
        to, letters, parcels = batch
        moved, errors = hold.send(letters, parcels, to, by)
        self._redriven += len(moved)
        self._corrected += sum(parcels[index].body is not letters[index].body for index in moved)
        self._gone += len(letters) - len(moved) - len(errors)
        for index, error in errors.items():
            if isinstance(error, Refused):
                self._refuse(letters[index], to, str(error))
        for error in errors.values():
            if not isinstance(error, Refused):
                raise error
        return [letters[index] for index in moved]

    def _refuse(self, letter: DeadLetter, to: Channel | None, why: str) -> tuple[DeadLetter, str]:
        why = storable(why, 2 * MAX_CAUSE)
        self._refusals[
            why if why in self._refusals or len(self._refusals) < _MAX_REFUSALS else "Others."
        ] += 1
        if to and to.fifo:
            self._stuck.add((to.name, letter.group))
        return letter, why

    def _channel(self, name: str) -> Channel | None:
        """With the settings that its broker holds, since those decide what it takes."""
        if name not in self._channels:
            channel = locate(self._brokers, name)
            if channel and name in self._brokers.config.channels:
                self._brokers.forget(name)
                stored = self._brokers.of(channel).describe(name, channel)
                channel = replace(stored, broker=channel.broker) if stored else channel
                channel = channel if stored or self._dry else self._brokers.sendable(name)
            self._channels[name] = channel
        return self._channels[name]

    def _is_atomic(self, home: Home) -> bool:
        to = self._channel(self._to or home.name)
        return isinstance(home.broker, SqlBroker) and to is not None and self._brokers.of(to) is home.broker

    def _warn(self, home: Home, source: str, to: Channel) -> None:
        if not self._is_atomic(home):
            self._note(_MAY_REPEAT)
        if to.fifo and to.name == source and to.on_exhausted == "dead":
            self._note(
                f'"{source}" goes on past a dead letter, so later messages of these groups have passed them. '
                "They are replayed in their own order, behind what is waiting."
            )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def revived(letter: DeadLetter, in_place: bool, now: float) -> Parcel:
    """The message with its attempts, its ttl and its trail afresh, and its death on record."""
    return Parcel(
        letter.id,
        letter.body,
        letter.type,
        letter.headers,
        letter.group,
        letter.timestamp,
        properties=letter.properties,
        ttl=letter.ttl,
        deadline=None if letter.ttl is None else now + letter.ttl,
        failures=failures_after_death(letter),
        redrives=letter.redrives + 1,
        remaining=letter.remaining if in_place else (),
    )
