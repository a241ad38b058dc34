"""A pump for each channel, the chores beside them, and their common start and end."""

from __future__ import annotations

import logging
import math
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from uuid import uuid4

import msgspec

from shunter.brokers.port import Broker
from shunter.brokers.registry import Brokers
from shunter.brokers.sql.store import History
from shunter.config.model import Channel
from shunter.errors import BrokerError, ConfigError, WorkerError
from shunter.runtime import heartbeat
from shunter.runtime.bell import Bell
from shunter.runtime.meter import Meter
from shunter.runtime.pauses import paused
from shunter.runtime.presence import Presence
from shunter.runtime.pump import TIME_TO_GIVE_BACK, Pump
from shunter.runtime.quarantine import Quarantine
from shunter.runtime.stage import Stage
from shunter.runtime.warnings import SUMMARY_SECONDS, Warnings

log = logging.getLogger("shunter")

CONTROL_SECONDS = 0.4
SAFETY_NET = 15.0
_IDLE_LOOKS_A_SECOND = 8
_TIME_FOR_GOODBYES = 2.0
_GOODBYE_PER_CHANNEL = 0.15  # SQS allows few tagging calls a second.


class Worker:
    def __init__(self, brokers: Brokers, grace: float) -> None:
        self.id = uuid4().hex[:12]
        self.brokers = brokers
        self.grace = grace
        self.pumps: dict[str, Pump] = {}  # Replaced, never changed, so any thread may iterate it.
        self.failure: BaseException | None = None
        self.stopping = False
        self.on_close: list[Callable[[], object]] = []
        self.on_reload: list[Callable[[], object]] = []
        self._started_at = brokers.clock()
        self._threads: dict[Pump, threading.Thread] = {}
        self._meters: dict[str, list[Meter]] = {}
        self._attended: set[Broker] = set()  # Those that have their chores.
        self._broker_chores: list[tuple[float, Callable[[Broker], object]]] = [(1.0, self._sweep)]
        self._presences: dict[Broker, Presence] = {}
        self._chores: list[threading.Thread] = []
        self._warnings = Warnings()
        self._quarantine = Quarantine(brokers, lambda: list(self._threads))
        self._bell = Bell()
        self._ended = threading.Event()
        self._closing = threading.Lock()

    def read(self, readings: Sequence[tuple[Channel, Stage]], stopped: Container[str]) -> None:
        """Read these channels from now on, but for the `stopped`. A pump goes on if its stage is the same."""
        wanted = {channel.name: (channel, stage) for channel, stage in readings}
        kept = {}
        for name, pump in self.pumps.items():
            if name in wanted and wanted[name][1] is pump.stage:
                kept[name], pump.channel = pump, wanted[name][0]
        # One that outlasts the wait goes on beside its successor, which would otherwise run its messages again.
        self._retire([pump for name, pump in self.pumps.items() if name not in kept], math.inf)
        fresh = {name: self._new_pump(*reading) for name, reading in wanted.items() if name not in kept}
        for name, pump in fresh.items():
            pump.paused = name in stopped
            self._meters[name] = [*self._meters.get(name, ()), pump.meter]
        self.pumps = {**kept, **fresh}
        self._attend_brokers()
        safety_net = max(SAFETY_NET, len(self.pumps) / _IDLE_LOOKS_A_SECOND)
        for name, pump in fresh.items():
            if self.stopping:
                pump.stop(0.0)
            self._threads[pump] = self._spawn(f"pump-{name}", partial(pump.run, safety_net))

    def start_chores(self) -> None:
        self.every(CONTROL_SECONDS, self._follow_pauses)
        self.every(SUMMARY_SECONDS, self._warnings.summarise)
        if store := self.brokers.store:
            self.every(heartbeat.BEAT_SECONDS, self._beat)
            self.every(60.0, History(store).prune)

    def on_each_broker(self, seconds: float, chore: Callable[[Broker], object]) -> None:
        """As `every`, with a thread for each broker, so that none can hold up another. Call it before `read`."""
        self._broker_chores.append((seconds, chore))

    def every(self, seconds: float, chore: Callable[[], object]) -> None:
        """Do a chore now and again on a thread of its own. An outage is sat out; any other error ends the worker."""
        name = getattr(getattr(chore, "func", chore), "__name__", "chore").strip("_")

        def repeat() -> None:
            failing = False
            while not self._ended.is_set():
                failing = _attempt(name, chore, quietly=failing)
                self._ended.wait(seconds)

        self._chores.append(self._spawn(name, repeat))

    def report(self) -> heartbeat.Heartbeat:
        readings = {name: heartbeat.reading_of(pump, self._meters[name]) for name, pump in self.pumps.items()}
        now = self.brokers.clock()
        return heartbeat.Heartbeat(
            self.id, socket.gethostname(), os.getpid(), self._started_at, now, readings
        )

    def counts(self) -> Counter[str]:
        meters = [meter for its in list(self._meters.values()) for meter in its]
        return sum((Counter(dict(meter.counts)) + Counter(dead=meter.refused) for meter in meters), Counter())

    def outages(self) -> dict[str, str]:
        """The channels that wait for a dependency of their handlers, with the cause."""
        return {name: cause for name, pump in self.pumps.items() if (cause := pump.brake.outage)}

    def stop(self, *, at_once: bool = False) -> None:
        """Begin to stop, with a grace period for running handlers or without. Safe in a signal handler."""
        self.stopping = True
        for pump in [*self.pumps.values(), *self._threads]:
            pump.stop(0.0 if at_once else self.grace)
        self._bell.ring()

    def wait(self, *, until_idle: bool = False) -> None:
        """Return once stopped or, with `until_idle`, once nothing that it reads is left to wait for."""
        next_look, gap = 0.0, 0.02
        while not self.stopping:
            # A signal that comes just before this wait, or to another thread, is handled only after it.
            self._bell.wait(0.01 if until_idle else 1.0)
            if until_idle and monotonic() >= next_look and all(pump.idle for pump in self.pumps.values()):
                with suppress(BrokerError):
                    if self._is_idle():
                        for name, cause in self.outages().items():
                            log.warning('"%s" is left waiting: a dependency is unavailable (%s)', name, cause)
                        return
                next_look, gap = monotonic() + gap, min(1.2 * gap, 0.5)

    def close(self) -> None:
        """Let running handlers finish, give back the rest, and raise if one of our threads died."""
        with self._closing:
            if not self._ended.is_set():
                self.stop()
                if running := sum(pump.held for pump in self.pumps.values()):
                    log.info("stopping: %d messages have up to %g s to finish", running, self.grace)
                self._retire(list(self._threads), self.grace)
                self._ended.set()
                deadline = monotonic() + TIME_TO_GIVE_BACK
                for chore in self._chores:
                    chore.join(deadline - monotonic())
                self._warnings.summarise()
                for action in self.on_close:
                    action()
                self._say_goodbye()
        if isinstance(self.failure, (WorkerError, ConfigError)):
            raise self.failure
        if self.failure is not None:
            raise WorkerError(
                f"The worker stopped, as one of its threads died: {self.failure!r}"
            ) from self.failure

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                log.critical("stopping, because the thread for %s died", name, exc_info=True)
                self.failure = self.failure or error
                self.stop()

        thread = threading.Thread(target=guarded, name=f"shunter-{name}", daemon=True)
        thread.start()
        return thread

    def _new_pump(self, channel: Channel, stage: Stage) -> Pump:
        broker = self.brokers.of(channel)
        presence = self._presences.setdefault(broker, Presence(broker, self.id))
        return Pump(channel, stage, self.brokers, presence, self._quarantine, self._warnings)

    def _retire(self, pumps: list[Pump], grace: float) -> None:
        for pump in pumps:
            pump.stop(grace)
        deadline = monotonic() + self.grace + TIME_TO_GIVE_BACK
        for pump in pumps:
            if pump in self._threads:
                pump.done.wait(deadline - monotonic())
        for pump in list(self._threads):
            if pump.done.is_set():
                self._threads.pop(pump, None)

    def _attend_brokers(self) -> None:
        """Tell other versions what this worker reads, and start the chores of each broker that is new to it."""
        channels = [Channel(""), *self.brokers.config.channels.values()]
        for broker in self.brokers.by_broker(channels):
            _attempt("announcing", partial(self._announce, broker))
            if broker not in self._attended:
                self._attended.add(broker)
                self._chores.append(self._spawn("leases", partial(self._keep_leases, broker)))
                self._chores.append(self._spawn("announcing", partial(self._keep_announcing, broker)))
                for seconds, chore in self._broker_chores:
                    self.every(seconds, partial(chore, broker))

    def _announce(self, broker: Broker) -> None:
        if presence := self._presences.get(broker):
            pumps = self.pumps.values()
            presence.announce({it.channel: it.stage.code_version for it in pumps if it.broker is broker})

    def _keep_announcing(self, broker: Broker) -> None:
        failing, interval = False, broker.notice_interval
        while True:
            if not failing and (presence := self._presences.get(broker)):
                failing = _attempt("announcing", presence.renew_lasting, quietly=True)
            if self._ended.wait(min(interval / 3, 5.0) if failing else interval):
                return
            failing = _attempt("announcing", partial(self._announce, broker), quietly=True)

    def _say_goodbye(self) -> None:
        acts: list[Callable[[], object]] = [presence.leave for presence in self._presences.values()]
        acts.append(partial(self._quarantine.close, _TIME_FOR_GOODBYES))
        if store := self.brokers.store:
            acts.append(partial(store.records.remove, heartbeat.KIND, self.id))
        threads = [threading.Thread(target=_attempt, args=("goodbye", act), daemon=True) for act in acts]
        deadline = monotonic() + min(_TIME_FOR_GOODBYES + _GOODBYE_PER_CHANNEL * len(self.pumps), SAFETY_NET)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline - monotonic())

    def _is_idle(self) -> bool:
        # A message in passage between two brokers can be missed by both, but not without a count moving.
        before = self.counts()
        for broker in list(self._attended):
            self._sweep(broker)
        now, pumps = monotonic(), self.pumps.values()
        channels = [pump.channel for pump in pumps if not (pump.paused or pump.brake.is_sure_of_outage(now))]
        if any(broker.unfinished(its) for broker, its in self.brokers.by_broker(channels).items()):
            return False
        return all(pump.idle for pump in self.pumps.values()) and self.counts() == before

    def _keep_leases(self, broker: Broker) -> None:
        failing = False
        while not self._ended.wait(min([0.5, *(pump.channel.lease / 8 for pump in list(self._threads))])):
            busy = [pump for pump in list(self._threads) if pump.held and pump.broker is broker]
            outages = [_attempt("renewing leases", pump.renew_leases, quietly=failing) for pump in busy]
            failing = any(outages)

    def _follow_pauses(self) -> None:
        stopped = paused(self.brokers)
        for name, pump in self.pumps.items():
            if pump.paused != (name in stopped):
                pump.paused = name in stopped
                log.info('"%s" is %s', name, "paused" if pump.paused else "resumed")
                pump.wake()

    def _sweep(self, broker: Broker) -> None:
        while not self.stopping and (expired := broker.sweep()):
            log.warning("%s messages are dead (expired): their ttl passed", f"{expired:,}")

    def _beat(self) -> None:
        record = msgspec.json.encode(self.report())
        self.brokers.require_store("heartbeats").records.write(
            heartbeat.KIND, self.id, record, heartbeat.KEPT_SECONDS
        )


def _attempt(name: str, chore: Callable[[], object], quietly: bool = False) -> bool:
    """Whether the chore met an outage."""
    try:
        chore()
    except BrokerError as error:
        if not quietly:
            log.warning("%s has to wait: %s", name.replace("_", " "), error)
        return True
    return False
