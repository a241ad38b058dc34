"""How much to fetch for the pools of one channel, given that no broker hands out messages by kind.

To find a message for a pool with room, a worker must take those of a full pool and put them off.
It does that at full speed for a kind that has come lately. For any other kind the search may well
be in vain, so it pauses between looks and leaves most of the time to the pools that have work.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import monotonic

from shunter.dispatch.handler import MAX_AHEAD
from shunter.dispatch.pool import AHEAD_SECONDS, Pool
from shunter.message import Delivery
from shunter.outcomes import Settlement

_EXPECTED_SECONDS = 10.0  # For so long after a message of a kind, more of them are expected.
_PAUSE_PER_SECOND = 20  # How long to pause for each second that a look took.
_LONGEST_PAUSE = 2.0
_SMALLEST_LOOK = 10


class Lookahead:
    def __init__(self, pools: Sequence[Pool]) -> None:
        self._pools = pools
        self._expected_until: dict[Pool, float] = {}
        self._crowded: list[Pool] = []  # Those that got more than they asked for, the last time.
        self._reach = 0  # How far to look past them for a kind that is expected.
        self._look_size = _SMALLEST_LOOK
        self._look_began: float | None = None
        self._turns_left = 0  # Until the last look's messages have been put off.
        self._next_look = 0.0

    def room(self) -> int:
        if self._turns_left:
            self._end_look()
        now, self._look_began = monotonic(), None
        rooms = {pool: room for pool in self._pools if (room := pool.room())}
        if expected := [pool for pool in rooms if self._expected_until.get(pool, 0.0) > now]:
            asked = sum([rooms[pool] for pool in expected])
            return asked if set(expected) <= set(self._crowded) else max(asked, self._reach)
        if not rooms or now < self._next_look:
            return 0
        self._look_began = now
        return max(sum(rooms.values()), self._look_size if self._crowded else 0)

    def feed(self, sorted_out: Mapping[Pool, list[Delivery]], settlement: Settlement) -> None:
        crowded = [pool for pool, taken in sorted_out.items() if pool.feed_or_put_off(taken, settlement)]
        self._expected_until.update(dict.fromkeys(sorted_out, monotonic() + _EXPECTED_SECONDS))
        self._reach = min(2 * sum(map(len, sorted_out.values())), MAX_AHEAD) if crowded else 0
        # A batch that a pool asked for says nothing about what waits behind it.
        if crowded or self._look_began is not None or len(sorted_out) > 1:
            self._crowded = crowded
        if crowded and self._look_began is not None:
            self._turns_left = 2

    def turn(self) -> None:
        """The pump collects outcomes. By its second turn after a look, it has settled those of the look."""
        if self._turns_left == 1:
            self._end_look()
        elif self._turns_left:
            self._turns_left -= 1

    def _end_look(self) -> None:
        now = monotonic()
        took = now - (self._look_began or now)
        self._turns_left = 0
        stalled = all(pool.is_stalled() for pool in self._crowded)
        self._next_look = now + min(took * (1 if stalled else _PAUSE_PER_SECOND), _LONGEST_PAUSE)
        size = 4 * self._look_size if stalled or took < AHEAD_SECONDS else self._look_size // 2
        self._look_size = max(_SMALLEST_LOOK, min(size, MAX_AHEAD))
