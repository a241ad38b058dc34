"""A list of polled messages that notes how the program reads it, to tell which it may have left unhandled.

Nothing shows which of several loops does the work, so one that stops early outweighs those that finish.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain, takewhile
from operator import length_hint
from typing import Any, SupportsIndex

from shunter.message import Message


class _Loop:
    def __init__(self, messages: list[Message], *, over_slice: bool, ends_at_last: bool) -> None:
        self.messages = messages
        self.over_slice = over_slice
        self.rest = iter(messages)
        self.is_search = False  # A generator expression drives it, as in `any(... for ...)`.
        self._ends_at_last = ends_at_last  # Whether to reach the last message is to finish.
        self._has_ended = False

    def start(self) -> Iterator[Message]:
        """Yields nothing. It runs when the loop asks for its first message, and notes who asks."""
        asker = sys._getframe().f_back
        self.is_search = asker is not None and asker.f_code.co_name == "<genexpr>"
        yield from ()

    def end(self) -> Iterator[Message]:
        """Yields nothing. It runs when the loop asks for more than the last message."""
        self._has_ended = True
        yield from ()

    @property
    def is_finished(self) -> bool:
        return self._has_ended or (self._ends_at_last and not length_hint(self.rest))

    def in_doubt(self, *, searching: bool) -> list[Message]:
        """The messages that it never reached, and the one at which it stopped.

        A `break` may come before the work on that one or after it, while a search has evaluated it.
        """
        left = length_hint(self.rest)
        if not (self.is_finished or (searching and self.is_search)):
            left += 1
        return self.messages[-left:] if left else []


class Reads:
    """How one batch and its slices have been read."""

    def __init__(self) -> None:
        self.single = False  # The program asked for one message, so it needs no loop to get past it.
        self.loops: list[_Loop] = []
        self.picked: set[int] = set()  # The ids of the messages taken by index, slice or `pop`.
        self.indexed: set[int] = set()  # Those of them taken one at a time.
        self.declined: set[int] = set()  # Those that the program has rejected, retried or released.

    def unhandled(self, batch: list[Message]) -> set[int]:
        """The ids of the messages that the program may not have handled."""
        whole = [loop for loop in self.loops if not loop.over_slice]
        finished = any(loop.is_finished for loop in whole)
        doubted = [each for loop in self.loops for each in loop.in_doubt(searching=finished)]
        if len(whole) < len(self.loops) or (not whole and self.picked - self.declined):
            doubted += [each for each in batch if id(each) not in self.picked]
        # Taking the first, the second and so on is a loop too. One index alone may be a mere look.
        counted = len(list(takewhile(self.indexed.__contains__, map(id, batch))))
        if 1 < counted < len(batch):
            doubted += batch[counted - 1 :]
        return set(map(id, doubted))


class Batch(list[Message]):
    def __init__(self, reads: Reads, *, is_slice: bool = False) -> None:
        self._reads = reads
        self._is_slice = is_slice

    def __iter__(self) -> Iterator[Message]:
        return self._loop(super().copy())

    def __reversed__(self) -> Iterator[Message]:
        return self._loop(super().copy()[::-1])

    def __getitem__(self, where: Any) -> Any:
        found = super().__getitem__(where)
        if not isinstance(where, slice):
            return self._pick(found)
        self._reads.picked.update(map(id, found))
        part = Batch(self._reads, is_slice=True)
        part.extend(found)
        return part

    def __reduce__(self) -> tuple[type[list[Message]], tuple[list[Message]]]:
        """Another process gets a plain list."""
        return list, (list(self),)

    def copy(self) -> list[Message]:
        twin = Batch(self._reads, is_slice=self._is_slice)
        twin.extend(super().copy())
        return twin

    def pop(self, index: SupportsIndex = -1) -> Message:
        return self._pick(super().pop(index))

    def _pick(self, message: Message) -> Message:
        self._reads.picked.add(id(message))
        self._reads.indexed.add(id(message))
        return message

    def _loop(self, messages: list[Message]) -> Iterator[Message]:
        # `zip` takes the last message without asking for more, just as a loop that breaks there.
        may_zip = "zip" in sys._getframe(2).f_code.co_names
        loop = _Loop(messages, over_slice=self._is_slice, ends_at_last=may_zip or self._reads.single)
        self._reads.loops.append(loop)
        return chain(loop.start(), loop.rest, loop.end())
