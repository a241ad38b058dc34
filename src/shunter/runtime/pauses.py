"""Channels whose delivery a person has stopped, in every worker."""

from __future__ import annotations

from shunter.brokers.registry import Brokers

_KIND = "paused"


def pause(brokers: Brokers, channel: str) -> None:
    name = brokers.declared(channel).name
    brokers.require_store("pauses").records.write(_KIND, name, repr(brokers.clock()).encode())


def resume(brokers: Brokers, channel: str) -> None:
    if not brokers.require_store("pauses").records.remove(_KIND, channel):
        brokers.declared(channel)  # A misspelt name must not look like success.


def paused(brokers: Brokers) -> dict[str, float]:
    """Each paused channel, and since when."""
    records = store.records.read(_KIND) if (store := brokers.store) else {}
    return {channel: float(since) for channel, since in records.items()}
