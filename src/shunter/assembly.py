"""Put a worker together from rules and handlers, and keep it in step with the rules as they change."""

from __future__ import annotations

import asyncio
import logging
import multiprocessing
import threading
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

from shunter.brokers.port import Broker
from shunter.brokers.registry import Brokers, is_sql
from shunter.config.check import check
from shunter.config.model import Channel, Config, Router
from shunter.config.ownership import RETRY, SHARED, Revision, differing, in_force, listed
from shunter.deadletters.collector import collect
from shunter.dispatch.dispatcher import Dispatcher
from shunter.dispatch.handler import Handler
from shunter.dispatch.processes import CHILD_NAME
from shunter.dispatch.tasks import OwnLoop
from shunter.errors import BrokerError, ConfigError, ShunterError, UnknownChannel, WorkerError, did_you_mean
from shunter.operations.alerts import Alarm
from shunter.operations.settings import kept_text, record_rules, store_settings
from shunter.routing import CompiledRouter
from shunter.runtime.pauses import paused
from shunter.runtime.reloading import FileWatch, check_same_brokers
from shunter.runtime.routing import RouterStage
from shunter.runtime.stage import Stage
from shunter.runtime.subscriptions import LiveRules
from shunter.runtime.worker import CONTROL_SECONDS, Worker

log = logging.getLogger("shunter")

_COLLECT_SECONDS = 5.0
_SETTINGS_SECONDS = 5.0
_READ_UNDER = (*RETRY, "fifo", "max_size", "ttl", "queue", "dead_letters")  # A pump is replaced for these.


class Assembly:
    def __init__(
        self,
        brokers: Brokers,
        load: Callable[[], Config],
        handlers: Sequence[Handler],
        hooks: Sequence[Any],
        *,
        only: Collection[str],
        watch: bool,
        grace: float,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.worker = Worker(brokers, grace)
        self._brokers = brokers
        self._load = load
        self._handlers = handlers
        self._hooks = hooks
        self._only = only
        self._watch = watch
        self._loop = loop
        self._loop_lock = threading.Lock()
        self._reload_asked = False
        self._file = FileWatch.since_reading(brokers.config)
        self._swapping = threading.Lock()
        self._rules: dict[str, LiveRules] = {}  # By the channel that each router reads.

    def start(self) -> Worker:
        if multiprocessing.current_process().name == CHILD_NAME:
            raise ConfigError(
                "A handler's process imported your program, which started another worker. "
                'Put app.run() under: if __name__ == "__main__":'
            )
        worker = self.worker
        try:
            worker.on_each_broker(_SETTINGS_SECONDS, self._follow_settings)
            if self._brokers.store:
                worker.on_each_broker(_COLLECT_SECONDS, self._collect_dead_letters)
            self._adopt(self._brokers.config)
            worker.start_chores()
            worker.every(CONTROL_SECONDS, self._follow_rules)
            worker.every(CONTROL_SECONDS, self._watch_the_loop)
            worker.every(1.0, Alarm(self._brokers, worker.report).keep_watch)
        except BaseException:
            worker.close()
            raise
        return worker

    def ask_for_reload(self) -> None:
        """Safe in a signal handler."""
        self._reload_asked = True

    def _adopt(self, config: Config) -> None:
        """Run on this configuration, or raise and leave the running one as it is.

        Nothing that runs can see the new one until it has been checked whole and its settings are stored.
        """
        brokers = self._brokers
        _check_support(brokers, config)
        rules = {router.source: self._compile(router, config) for router in self._chosen_routers(config)}
        check_examples(config, [live.compiled for live in rules.values()])
        declared = [config.channels[source] for source in rules] + self._handled_channels(config)
        if not declared:
            raise ConfigError(
                'There is nothing to run. Add "routers" to the rules file, or name an app with handlers.'
            )
        for channel in declared:
            self._stage_for(channel, rules)  # This checks the handlers.
        stopped = paused(brokers)
        with self._swapping:
            revisions = store_settings(brokers, config, channels_read(config, self._handlers), applying=False)
            stored = {each.after.name: each.after for each in revisions}
            running = {source: live.file_version for source, live in self._rules.items()}
            brokers.adopt(config)
            self._rules = rules
            self._read([in_force(channel, stored.get(channel.name)) for channel in declared], stopped)
        _log_kept_settings(config, revisions)
        record_rules(brokers, {source: live.file_version for source, live in rules.items()}, running)

    def _read(self, channels: list[Channel], stopped: Container[str]) -> None:
        readings = [(channel, self._stage_for(channel, self._rules)) for channel in channels]
        for channel, stage in readings:
            if isinstance(stage, RouterStage):
                stage.rules = self._rules[channel.name]
        self.worker.read(readings, stopped)

    def _stage_for(self, channel: Channel, rules: dict[str, LiveRules]) -> Stage:
        pump, routed = self.worker.pumps.get(channel.name), channel.name in rules
        if (
            pump
            and routed == isinstance(pump.stage, RouterStage)
            and not differing(pump.channel, channel, _READ_UNDER)
        ):
            return pump.stage
        if routed:
            return RouterStage(rules[channel.name], self._brokers)
        handlers = [handler for handler in self._handlers if handler.channel == channel.name]
        return Dispatcher(channel, handlers, self._brokers, self._hooks, self._event_loop)

    def _chosen_routers(self, config: Config) -> list[Router]:
        routers = config.routers
        known = {
            *routers,
            *(each.source for each in routers.values()),
            *(each.channel for each in self._handlers),
        }
        for name in self._only:
            if name not in known:
                raise ConfigError(
                    f'"{name}" is no router, and no channel that is read.{did_you_mean(name, known)}'
                )
        return [router for router in routers.values() if self._is_chosen(router.name, router.source)]

    def _is_chosen(self, *names: str) -> bool:
        return not self._only or any(name in self._only for name in names)

    def _compile(self, router: Router, config: Config) -> LiveRules:
        rules = LiveRules(self._brokers, router)
        for name in rules.compiled.watched:
            try:
                self._brokers.declared(name, config)
            except UnknownChannel as error:
                raise ConfigError(
                    f'router "{router.name}" reads the depth of a channel: {error}', router.where
                ) from None
        return rules

    def _handled_channels(self, config: Config) -> list[Channel]:
        routed = {router.source: router for router in config.routers.values()}
        channels: dict[str, Channel] = {}
        for handler in self._handlers:
            if router := routed.get(handler.channel):
                raise handler.error(
                    f'reads "{handler.channel}", and so does router "{router.name}". '
                    "A channel has one router or one set of handlers: route to a channel for this handler."
                )
            if self._is_chosen(handler.channel) and handler.channel not in channels:
                try:
                    channels[handler.channel] = self._brokers.declared(handler.channel, config)
                except UnknownChannel as error:
                    raise ConfigError(str(error), handler.where) from None
        return list(channels.values())

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        with self._loop_lock:
            if self._loop is None:
                own = OwnLoop()
                self._loop = own.loop
                self.worker.on_close.append(own.close)
            return self._loop

    def _watch_the_loop(self) -> None:
        if self._loop is not None and self._loop.is_closed():
            raise WorkerError("The event loop for async handlers has ended, so the worker stops.")

    def _follow_rules(self) -> None:
        changed = self._watch and self._file.has_changed()
        if (self._reload_asked or changed) and not self.worker.stopping:
            self._reload_asked = False
            self._reload()
        for pump in self.worker.pumps.values():
            if isinstance(pump.stage, RouterStage):
                pump.stage.rules.refresh()  # So that an idle router reports the version that it would use.

    def _follow_settings(self, broker: Broker) -> None:
        """Take up the shared settings that another worker, or `apply`, has stored."""
        pumps = self.worker.pumps
        current = self._brokers.in_force([pump.channel for pump in pumps.values() if pump.broker is broker])
        if changed := {each.name: each for each in current if each != pumps[each.name].channel}:
            with self._swapping:
                if self.worker.pumps is pumps and not self.worker.stopping:
                    for name, channel in changed.items():
                        keys = differing(channel, pumps[name].channel, SHARED)
                        log.info('"%s" runs under new stored settings (%s)', name, listed(channel, keys))
                    stopped = [name for name, pump in pumps.items() if pump.paused]
                    self._read([changed.get(name, pump.channel) for name, pump in pumps.items()], stopped)

    def _reload(self) -> None:
        try:
            config = self._load()
            check_same_brokers(config, self._brokers.config)
            self._adopt(config)
        except BrokerError:
            self._reload_asked = True
            raise
        except ShunterError as error:
            log.error("THE RULES WERE NOT RELOADED, and the old ones keep running. %s", error)
        else:
            for action in self.worker.on_reload:
                action()
            log.info("the rules were reloaded")
            self._log_findings(config)

    def _log_findings(self, config: Config) -> None:
        from shunter.routing import proof

        stages = [pump.stage for pump in self.worker.pumps.values()]
        if routers := [stage.rules.compiled for stage in stages if isinstance(stage, RouterStage)]:
            for finding in proof.check(config, compiled=routers):
                log.warning("%s: %s", finding.kind, finding.text)

    def _collect_dead_letters(self, broker: Broker) -> None:
        brokers, outage = self._brokers, None
        declared = brokers.by_broker(brokers.config.channels.values()).get(broker, [])
        for channel in brokers.in_force([each for each in declared if not is_sql(brokers.url_of(each))]):
            try:
                while not self.worker.stopping and collect(brokers, channel):
                    pass
            except BrokerError as error:  # It may concern this queue alone.
                outage = error
        if outage:
            raise outage


def channels_read(config: Config, handlers: Iterable[Handler]) -> set[str]:
    return {router.source for router in config.routers.values()} | {each.channel for each in handlers}


def check_rules(config: Config, *, examples: bool = True) -> None:
    check(config)
    compiled = [CompiledRouter(router) for router in config.routers.values()]
    if examples:
        check_examples(config, compiled)


def check_examples(config: Config, compiled: Iterable[CompiledRouter]) -> None:
    """Refuse rules that fail their own examples. `compiled` spares compiling some of them again."""
    known = {each.router.name: each for each in compiled}
    for router in config.routers.values():
        if router.examples:
            from shunter.routing.examples import failed_examples

            same = known.get(router.name)
            for finding in failed_examples(
                same if same and same.router == router else CompiledRouter(router)
            ):
                raise ConfigError(f"{finding.text} Mend the rule or the example.")


def _log_kept_settings(config: Config, revisions: list[Revision]) -> None:
    for revision in revisions:
        if revision.kept:
            log.warning("%s", kept_text(revision, applying=False))
    fifo = {each.after.name for each in revisions if each.after.fifo}
    for router in config.routers.values():
        for name in (
            () if router.source in fifo else fifo & {it for rule in router.rules for it in rule.to.channels}
        ):
            log.warning(
                '"%s" is a FIFO channel, but "%s" keeps no order for what is routed there',
                name,
                router.source,
            )


def _check_support(brokers: Brokers, config: Config) -> None:
    check(config)
    for router in config.routers.values():
        if router.history:
            brokers.require_store(f'the history of router "{router.name}"')
    on_sqs = any(
        brokers.url_of(channel).startswith("sqs:") for channel in [*config.channels.values(), Channel("")]
    )
    if on_sqs and not (brokers.store or config.accept_retention):
        raise ConfigError(
            "SQS deletes messages after 14 days, dead letters too. "
            'Name a SQL database under "store" to keep them, or set "accept_retention: true".'
        )
