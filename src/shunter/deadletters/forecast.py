"""Where today's rules would take a message. Nothing is sent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from shunter.brokers.admission import misfits
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.deadletters.finding import locate
from shunter.deadletters.room import Room
from shunter.message import DeadLetter, Parcel
from shunter.outcomes import Dead, Forward, owed
from shunter.routing import CompiledRouter
from shunter.runtime.subscriptions import with_subscriptions


class Forecast(Struct, frozen=True):
    """A redrive would put `letter` into `to`. Each fate is the channel where a copy ends, or how else it does."""

    letter: DeadLetter
    to: str
    fates: tuple[str, ...]


class Routes:
    """The routers as they run now, with their subscriptions."""

    def __init__(self, brokers: Brokers, room: Room | None = None) -> None:
        self._brokers = brokers
        self._room = room or Room(brokers)
        self._declared = {router.source: router for router in brokers.config.routers.values()}
        self._compiled: dict[str, CompiledRouter] = {}
        self._channels: dict[str, Channel | None] = {}

    def reachable(self, name: str) -> list[str]:
        """The channel, and all that routers can take a message to from there."""
        found = [name]
        for each in found:
            if router := self._router(each):
                found += [to for to in router.destinations if to not in found]
        return found

    def fates(self, name: str, parcels: Sequence[Parcel]) -> list[tuple[str, ...]]:
        fates: dict[int, list[str]] = defaultdict(list)
        self._follow(name, parcels, (), fates)
        return [tuple(dict.fromkeys(fates[id(parcel)])) for parcel in parcels]

    def _follow(
        self, name: str, parcels: Sequence[Parcel], path: tuple[str, ...], fates: dict[int, list[str]]
    ) -> None:
        def end(some: Sequence[Parcel], fate: str) -> None:
            for parcel in some:
                fates[id(parcel)].append(fate)

        if (channel := self._channel(name)) is None:
            return end(parcels, f"dead in {name} as no-receiver")
        if name in path:
            return end(parcels, f"dead in {name} as loop")
        unfit = misfits(channel, parcels)
        onward: dict[tuple[str, ...], list[Parcel]] = defaultdict(list)
        for index, parcel in enumerate(parcels):
            if index in unfit:
                end([parcel], f"dead in {name} as {unfit[index].reason}")
            else:
                onward[() if path else owed(parcel, name).to].append(parcel)
        undecided = onward.pop((), [])
        if router := self._router(name):
            depths = {each: self._depth(each) for each in router.watched}
            for outcome, some in router.route(undecided, self._brokers.clock(), depths).items():
                if isinstance(outcome, Forward):
                    onward[outcome.to] += some
                else:
                    end(
                        some,
                        f"dead in {name} as {outcome.reason}" if isinstance(outcome, Dead) else "dropped",
                    )
        else:
            # The first channel's room has been taken already, and a router empties its own.
            fitting = self._room.take(channel, len(undecided)) if path else len(undecided)
            end(undecided[:fitting], name)
            end(undecided[fitting:], f"dead in {name} as overflow")
        for destinations, some in onward.items():
            for to in destinations:
                self._follow(to, some, (*path, name), fates)
        return None

    def _router(self, name: str) -> CompiledRouter | None:
        if name in self._declared and name not in self._compiled:
            self._compiled[name] = CompiledRouter(with_subscriptions(self._brokers, self._declared[name]))
        return self._compiled.get(name)

    def _channel(self, name: str) -> Channel | None:
        if name not in self._channels:
            self._channels[name] = locate(self._brokers, name)
        return self._channels[name]

    def _depth(self, name: str) -> int:
        channel = self._channel(name)
        return self._brokers.of(channel).depth(channel) if channel else 0
