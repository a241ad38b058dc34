"""What a worker tells the store about itself: progress, not just life."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from time import monotonic

import msgspec
from msgspec import Struct

from shunter.brokers.registry import Brokers
from shunter.runtime.meter import Meter
from shunter.runtime.pump import Pump

KIND = "worker"
BEAT_SECONDS = 2.0
SILENT_SECONDS = 5 * BEAT_SECONDS
KEPT_SECONDS = 600.0


class Reading(Struct, frozen=True, omit_defaults=True):
    """One channel, as one worker reads it."""

    kind: str  # "router" or "handlers"
    name: str
    version: str
    progress_at: float
    counts: dict[str, int] = {}  # Since the start: done, failed, dead, and returned with no attempt spent.
    busy_seconds: float = 0.0
    held: int = 0
    paused: bool = False
    braked: bool = False
    outage: str | None = None  # The cause for which a handler has applied the brake.
    suspects: int = 0  # Messages in quarantine.
    put_off_id: str | None = None  # The message that handlers have been putting off for longest.
    put_off_seconds: float = 0.0
    error: str | None = None
    running_id: str | None = None  # The message that has run the longest.
    running_group: str | None = None
    running_seconds: float = 0.0


class Heartbeat(Struct, frozen=True):
    id: str
    host: str
    pid: int
    started_at: float
    at: float
    channels: dict[str, Reading]


def reading_of(pump: Pump, meters: Sequence[Meter]) -> Reading:
    """`meters` are those of every pump that has read the channel in this worker."""
    stage, braked = pump.stage, pump.brake.is_reported(monotonic())
    running, seconds = stage.longest_running() or (None, 0.0)
    put_off = pump.meter.put_off
    return Reading(
        stage.kind,
        stage.name,
        stage.version,
        pump.meter.progress_at,
        counts=dict(sum((Counter(dict(meter.counts)) for meter in meters), Counter[str]())),
        busy_seconds=sum(meter.busy_seconds for meter in meters),
        held=pump.held,
        paused=pump.paused,
        braked=braked,
        outage=pump.brake.outage if braked else None,
        suspects=pump.meter.suspects,
        put_off_id=put_off.id if put_off else None,
        put_off_seconds=put_off.seconds if put_off else 0.0,
        error=pump.error,
        running_id=running.id if running else None,
        running_group=running.group if running else None,
        running_seconds=seconds,
    )


def heartbeats(brokers: Brokers) -> list[Heartbeat]:
    """The last word of each worker that is running, or that died lately without a goodbye."""
    records = store.records.read(KIND) if (store := brokers.store) else {}
    return [msgspec.json.decode(record, type=Heartbeat) for record in records.values()]
