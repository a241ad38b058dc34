"""Dead letters in a RabbitMQ or SQS queue. To look at one is to hold it, so a look is bounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing

from shunter.brokers.port import LettersOutOfReach
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.deadletters.home import Hold, Home, Sent, corrected, keep_originals
from shunter.deadletters.selection import Selection
from shunter.message import DeadLetter, Parcel

LOOK = 1000
_STEP = 100


class Queue(Home):
    def __init__(self, brokers: Brokers, channel: Channel, notes: list[str]) -> None:
        self.brokers = brokers
        self.broker = brokers.of(channel)
        self.channel = channel
        self.name = channel.name
        self.notes = notes
        self.cut = (
            f'{self.broker.title} cannot search, so only {LOOK:,} dead letters of "{channel.name}" were looked '
            'at. To reach them all, name a "store" (and set "collect: true" for a queue that is not Shunter\'s).'
        )

    def read(self, selection: Selection, after: int = 0) -> Iterator[tuple[int, DeadLetter]]:
        seen, missing = 0, _Missing(selection)
        with closing(self.broker.dead_queue(self.channel)) as queue:
            try:
                while letters := queue.take(min(_STEP, LOOK - seen) or 1):
                    if seen == LOOK:
                        raise LettersOutOfReach(self.cut)
                    missing.found(letters)
                    for letter in letters:
                        seen += 1
                        if seen > after and self.selects(selection, letter):
                            yield seen, letter
            except LettersOutOfReach as error:
                if missing:
                    self.notes.append(str(error))

    def hold(self, selection: Selection) -> Hold:
        return _Stream(self, selection)

    def is_dead_queue(self, name: str) -> bool:
        return name == self.channel.dead_letters

    def missing(self, name: str) -> str:
        return f'{self.broker.title} has no queue "{name}". Create it again, or name another with --to.'

    def selects(self, selection: Selection, letter: DeadLetter) -> bool:
        name = self.channel.name
        # Channels may share one dead-letter queue.
        if letter.channel != name and {name, letter.channel} <= self.brokers.config.channels.keys():
            return False
        return selection.filter.passes(letter) and selection.matches(letter)


class _Missing:
    """True until every id or ref that a selection names has been found, and always if it names none."""

    def __init__(self, selection: Selection) -> None:
        self._filter = selection.filter
        self._by_name = selection.by_name
        self._names = set(self._filter.refs or self._filter.ids or ())

    def found(self, letters: Sequence[DeadLetter]) -> None:
        self._names -= {str(letter.ref) if self._filter.refs else letter.id for letter in letters}

    def __bool__(self) -> bool:
        return bool(self._names) or not self._by_name


class _Stream(Hold):
    """Works off a queue of any length, as long as no more than `LOOK` letters have to be passed over."""

    def __init__(self, home: Queue, selection: Selection) -> None:
        self._home = home
        self._selection = selection
        self._began = home.brokers.clock()
        stats = home.broker.stats([home.channel]).get(home.channel.name)
        self._expected = stats.dead if stats else 0
        self._queue = home.broker.dead_queue(home.channel)
        self._held = 0
        self._missing = _Missing(selection)
        self._sent: set[tuple[str, int]] = set()

    def count(self) -> int:
        refs = [letter.ref for _, letter in self._home.read(self._selection)]
        self._selection = self._selection.narrowed(ref=refs)
        self._missing = _Missing(self._selection)
        return len(refs)

    def again(self) -> Hold:
        return _Stream(self._home, self._selection)

    def take(self, limit: int) -> list[DeadLetter]:
        while self._held < LOOK:
            try:
                letters = self._queue.take(min(limit, _STEP, LOOK - self._held))
            except LettersOutOfReach as error:
                self.unfinished = str(error) if self._missing else None
                return []
            if not letters:
                return []
            self._missing.found(letters)
            self._held += len(letters)
            old = [letter for letter in letters if not self._is_new(letter)]
            if chosen := [letter for letter in old if self._home.selects(self._selection, letter)]:
                self.selected += len(chosen)
                return chosen
        if self._expected > 0 and self._missing:
            self.unfinished = self._home.cut
        return []

    def _is_new(self, letter: DeadLetter) -> bool:
        """Whether it died after we began. Neither the queue's length nor another's clock can tell alone."""
        if (letter.id, letter.redrives) in self._sent:
            return True
        self._expected -= 1
        # RabbitMQ tells the time of a death in whole seconds.
        return self._expected < 0 and letter.died_at >= (
            self._began if letter.died_at % 1 else int(self._began)
        )

    def send(self, letters: Sequence[DeadLetter], parcels: Sequence[Parcel], to: Channel, by: str) -> Sent:
        brokers = self._home.brokers
        if originals := corrected(letters, parcels):
            keep_originals(brokers.require_store("the original of a corrected body").database, originals, by)
        errors = brokers.of(to).send(to, parcels)
        confirmed = [index for index in range(len(letters)) if index not in errors]
        self._sent.update((parcels[index].id, parcels[index].redrives) for index in confirmed)
        self.erase([letters[index] for index in confirmed])
        return confirmed, errors

    def erase(self, letters: Sequence[DeadLetter]) -> int:
        self._queue.remove(letters)
        self._held -= len(letters)
        return len(letters)

    def close(self) -> None:
        self._queue.close()
