"""The one interface to a channel's dead letters, wherever they lie."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import copy

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shunter.brokers.admission import unknown_channel
from shunter.brokers.port import BATCH_BYTES
from shunter.brokers.registry import Brokers
from shunter.brokers.sql.store import revisions
from shunter.brokers.sql.store.search import Cause, is_ref
from shunter.deadletters import audit
from shunter.deadletters.balance import Balance
from shunter.deadletters.finding import channels_with_dead_letters, homes, locate, sql_brokers
from shunter.deadletters.forecast import Forecast
from shunter.deadletters.home import Hold, Home
from shunter.deadletters.redrive import Correction, Redrive
from shunter.deadletters.selection import Moment, Selection, Several, moment
from shunter.deadletters.story import Story, envelope, story
from shunter.durations import seconds
from shunter.errors import UsageError
from shunter.message import DeadLetter
from shunter.parcels import Duration, encode_body

_ERASED_AT_ONCE = 1000


class Page(Struct, frozen=True):
    letters: list[DeadLetter]
    next: str | None  # The `after` of the following page, if there is one.


class DeadLetters:
    """A channel's dead letters, or a selection of them. Each call looks afresh.

    `notes` gathers the reasons why a call may not have seen them all.
    """

    def __init__(self, brokers: Brokers, channel: str) -> None:
        self.channel = channel
        self.notes: list[str] = []
        self._brokers = brokers
        self._selection = Selection()
        self._pins: list[tuple[Home, Hold]] | None = None

    @classmethod
    def everywhere(cls, brokers: Brokers) -> list[DeadLetters]:
        """Those of each channel that has any, be it deleted or no longer in the rules file."""
        return [cls(brokers, name) for name in channels_with_dead_letters(brokers)]

    def where(
        self,
        when: str | None = None,
        *,
        id: Several = None,
        ref: Several = None,
        reason: Several = None,
        cause: Several = None,
        since: Moment | None = None,
    ) -> DeadLetters:
        """Those that also pass all of these filters."""
        if self._pins is not None:
            raise UsageError("Narrow a selection before pinning it.")
        at = None if since is None else moment(since, self._brokers.clock())
        fewer = copy(self)
        fewer.notes, fewer._selection = [], self._selection.narrowed(id, ref, reason, cause, at, when)
        return fewer

    def pinned(self) -> DeadLetters:
        """A copy whose `count`, `preview`, `redrive` and `discard` keep to those that are selected now."""
        fixed = copy(self)
        with self._holding() as fixed._pins:
            for _, hold in fixed._pins:
                hold.count()
        return fixed

    def __iter__(self) -> Iterator[DeadLetter]:
        return (letter for home in self._homes() for _, letter in home.read(self._selection))

    def count(self) -> int:
        if self._pins is not None:
            with self._holding() as holds:
                return sum(hold.count() for _, hold in holds)
        return sum(cause.count for cause in self.summary())

    __len__ = count

    def summary(self) -> list[Cause]:
        """The largest group first."""
        causes: dict[tuple[str, str, str], Cause] = {}
        for home in self._homes():
            for cause in home.summary(self._selection):
                if other := causes.get(key := (cause.channel, cause.reason, cause.cause)):
                    first, last = min(cause.first, other.first), max(cause.last, other.last)
                    cause = replace(cause, count=cause.count + other.count, first=first, last=last)
                causes[key] = cause
        return sorted(causes.values(), key=lambda cause: (-cause.count, cause.first))

    def page(self, after: str | None = None, limit: int = 50) -> Page:
        """Up to `limit`, and fewer if their bodies are large."""
        start, _, place = (after or "0.0").partition(".")
        if not (is_ref(start) and is_ref(place) and limit > 0):
            raise UsageError('"after" takes the "next" of an earlier page, and "limit" is at least 1.')
        letters: list[DeadLetter] = []
        size = 0
        for number, home in list(enumerate(self._homes()))[int(start) :]:
            for at, letter in home.read(self._selection, int(place) if number == int(start) else 0):
                if len(letters) == limit or size > 4 * BATCH_BYTES:
                    return Page(letters, after)
                letters.append(letter)
                after, size = f"{number}.{at}", size + len(letter.body)
        return Page(letters, None)

    def show(self) -> Iterator[Story]:
        letters, databases = iter(self), sql_brokers(self._brokers)
        return (story(letter, databases) for letter in letters)

    def export(self) -> Iterator[bytes]:
        """JSON Lines that `shunter send --envelopes` reads."""
        return (msgspec.json.encode(envelope(letter)) + b"\n" for letter in self)

    def preview(self, to: str | None = None, correct: object = None) -> Iterator[Forecast]:
        """What a redrive would do with each, under today's rules. Changes nothing."""
        with self._redrive(to, correct) as redrive:
            yield from redrive.preview()
            self.notes += filter(None, [redrive.balance.stopped])

    def redrive(
        self,
        to: str | None = None,
        *,
        correct: object = None,
        dry_run: bool = False,
        rate: float | None = None,
        canary: int | None = None,
        canary_wait: Duration = 60,
        progress: Callable[[Balance], object] | None = None,
        foretell: Callable[[Forecast], object] | None = None,
        by: str | None = None,
    ) -> Balance:
        """Send them back to the channel where they failed, or `to` another.

        `correct` is the new body of a single letter, or a function that takes each and returns its
        new body or None. `rate` is in messages a second. With `canary`, so many go first, and the
        rest only if those get through. `progress` gets the balance after each batch, and
        `foretell` each letter's forecast in a dry run.
        """
        if rate is not None and not 1e-6 <= rate < math.inf:
            raise UsageError(f'"rate" is a number of messages a second, above 0, not {rate!r}.')
        if canary is not None and (type(canary) is not int or canary < 1):
            raise UsageError(f'"canary" is a whole number of messages, at least 1, not {canary!r}.')
        wait, by = seconds(canary_wait, "canary_wait"), audit.actor(by)
        noted = len(self.notes)
        with self._redrive(to, correct) as redrive:
            if dry_run:
                for forecast in redrive.preview():
                    if foretell:
                        foretell(forecast)
            else:
                act = "redrive" if correct is None else "correct"
                what = f"{self._selection}; to {to}" if to else str(self._selection)
                with audit.recording(
                    self._brokers, act, self.channel, what, by, lambda: str(redrive.balance)
                ):
                    redrive.run(by, rate, canary, wait, progress or (lambda balance: None))
            balance, unseen = redrive.balance, self.notes[noted:]
            named = self._selection.filter.refs or self._selection.filter.ids
            complete = not unseen or (named and balance.selected >= len(named))
            stopped = balance.stopped or (None if complete else unseen[0])
            notes = [text for text in dict.fromkeys(balance.notes + self.notes) if text != stopped]
            return replace(balance, stopped=stopped, notes=notes)

    def discard(self, *, by: str | None = None, confirm: Callable[[int], object] | None = None) -> int:
        """Erase them, with their earlier bodies and their history, and return how many.

        `confirm` gets their number first, and may raise. None that dies meanwhile is erased.
        """
        tally: Counter[str] = Counter()
        with self._holding() as holds:
            if confirm:
                confirm(sum(hold.count() for _, hold in holds))
            what, databases = str(self._selection), sql_brokers(self._brokers)
            with audit.recording(
                self._brokers, "discard", self.channel, what, by, lambda: f"{tally['erased']:,} erased"
            ):
                for home, hold in holds:
                    while taken := hold.take(_ERASED_AT_ONCE):
                        letters = [letter for letter in taken if self._surely_dead(home, letter)]
                        tally["spared"] += len(taken) - len(letters)
                        # The letter goes last, so that after a kill it still leads to the rest.
                        for broker in databases:
                            revisions.erase_messages(broker.database, [letter.id for letter in letters])
                        tally["erased"] += hold.erase(letters)
                    self.notes += filter(None, [hold.unfinished])
                if ids := self._selection.only_ids:  # They may be of messages that have long been handled.
                    for broker in databases:
                        revisions.erase_messages(broker.database, ids)
        if tally["spared"]:
            self.notes.append(
                f'{tally["spared"]:,} messages in "{self.channel}" show no sign of having died, and were kept. '
                'Discard them by id or ref, or empty the queue with "shunter purge".'
            )
        return tally["erased"]

    def _surely_dead(self, home: Home, letter: DeadLetter) -> bool:
        """A live queue may have been named by mistake for a foreign dead-letter queue."""
        return self._selection.by_name or not home.is_dead_queue(letter.channel)

    def _homes(self) -> list[Home]:
        return homes(self._brokers, self.channel, self.notes)

    @contextmanager
    def _holding(self) -> Iterator[list[tuple[Home, Hold]]]:
        if self._pins is None:
            holds = ((home, home.hold(self._selection)) for home in self._homes())
        else:
            holds = ((home, hold.again()) for home, hold in self._pins)
        with ExitStack() as stack:
            yield [(home, stack.enter_context(closing(hold))) for home, hold in holds]

    @contextmanager
    def _redrive(self, to: str | None, correct: object) -> Iterator[Redrive]:
        if to is not None and locate(self._brokers, to) is None:
            raise unknown_channel(to, (channel.name for channel in self._brokers.channels()))
        with self._holding() as holds:
            yield Redrive(self._brokers, holds, to, self._correction(correct, holds))

    def _correction(self, correct: object, holds: list[tuple[Home, Hold]]) -> Correction | None:
        if correct is None:
            return None
        if not sql_brokers(self._brokers):
            self._brokers.require_store("the original of a corrected body")
        if callable(correct):
            return correct
        body = encode_body(correct)
        if (count := sum(hold.count() for _, hold in holds)) != 1:
            raise UsageError(
                f"A new body is for one dead letter, and {count:,} are selected. "
                "Select one by its ref, or correct them with a function."
            )
        return lambda letter: body
