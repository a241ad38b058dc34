"""Whether a channel has room. A redrive, its dry run and a move all ask here, and so agree."""

from __future__ import annotations

from shunter.brokers.port import Stats
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel


def stats_of(brokers: Brokers, channel: Channel) -> Stats:
    return brokers.of(channel).stats([channel]).get(channel.name, Stats())


def length_of(brokers: Brokers, channel: Channel) -> int:
    """The messages that count towards `max_length`."""
    stats = stats_of(brokers, channel)
    return stats.ready + stats.leased + stats.delayed


class Room:
    """Each channel's free places, counted when first asked for, less those that have been taken since."""

    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers
        self._free: dict[str, int] = {}

    def take(self, channel: Channel, wanted: int) -> int:
        """How many of `wanted` more messages fit."""
        if channel.max_length is None:
            return wanted
        if channel.name not in self._free:
            self._free[channel.name] = max(0, channel.max_length - length_of(self._brokers, channel))
        fitting = min(wanted, self._free[channel.name])
        self._free[channel.name] -= fitting
        return fitting
