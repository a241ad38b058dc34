"""The one object that programs hold. It wires the layers together, and imports each when first needed."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from weakref import WeakSet

from msgspec.structs import replace

from shunter.brokers.registry import Brokers
from shunter.config import build
from shunter.config.check import check
from shunter.config.load import from_keys, load
from shunter.config.model import Channel, Config, Router, Rule
from shunter.durations import seconds
from shunter.errors import ConfigError, UsageError, did_you_mean
from shunter.parcels import Duration, for_one_commit, new_parcels, parcel_stream
from shunter.sender import Sender

if TYPE_CHECKING:
    import asyncio
    from collections import Counter

    from shunter.aio import AsyncApp
    from shunter.assembly import Assembly
    from shunter.brokers.port import Stats
    from shunter.deadletters import DeadLetters
    from shunter.dispatch.handler import Handler
    from shunter.message import Delivery
    from shunter.operations.doctor import Trouble
    from shunter.runtime.receiving import Received
    from shunter.runtime.worker import Worker

Function = TypeVar("Function", bound=Callable[..., Any])


class App:
    """`App("shunter.yaml")`, or the file's top-level keys as arguments. Opens no connection until it is used."""

    def __init__(
        self, config: str | os.PathLike[str] | Config | None = None, *, broker: str | None = None, **keys: Any
    ) -> None:
        if isinstance(config, str) and "://" in config:
            raise UsageError(
                "App's first argument is the path of a rules file. For a URL, write App(broker=URL)."
            )
        if config is not None and keys:
            raise UsageError(f"Put {', '.join(keys)} into the rules file, or use app.channel and app.router.")
        self._keys = keys if broker is None else {**keys, "broker": broker}
        self._channels: dict[str, Channel] = {}
        self._routers: dict[str, Router] = {}
        self.handlers: list[Handler] = []
        self.hooks: list[Callable[..., Any]] = []
        self._workers: WeakSet[Worker] = WeakSet()
        if config is None:
            self.brokers = Brokers(replace(from_keys(**self._keys), program=_caller().rpartition(":")[0]))
        else:
            self.brokers = Brokers(
                self._completed(config if isinstance(config, Config) else load(config, broker=broker))
            )

    @property
    def config(self) -> Config:
        return self.brokers.config

    @cached_property
    def aio(self) -> AsyncApp:
        """The awaitable twins of these methods."""
        from shunter.aio import AsyncApp

        return AsyncApp(self)

    def channel(self, name: str, **keys: Any) -> None:
        """Declare a channel, with the keys that the rules file has for it."""
        self._extend("channel", self._channels, build.channel(name, keys, _caller()))

    def router(self, name: str, **keys: Any) -> None:
        """Declare a router, with the keys that the rules file has for it; `source=` stands for `from`."""
        self._extend("router", self._routers, build.router(name, keys, _caller()))

    def handler(
        self,
        channel: str,
        *,
        when: str | None = None,
        type: str | Sequence[str] | None = None,
        concurrency: int = 1,
        pool: Literal["elastic", "fixed", "process"] = "elastic",
        buffer: int = 1000,
        batch: int | None = None,
        timeout: Duration | None = None,
    ) -> Callable[[Function], Function]:
        """Call the decorated function for the channel's messages, or for those that `when` and `type` choose."""
        from shunter.dispatch.handler import condition_for

        return self._decorator(
            channel,
            when=condition_for(when, type, _caller()),
            concurrency=concurrency,
            pool=pool,
            buffer=buffer,
            batch=batch,
            timeout=None if timeout is None else seconds(timeout, "timeout"),
        )

    def route(self, channel: str, *, concurrency: int = 1) -> Callable[[Function], Function]:
        """Send each of the channel's messages to the channel, or channels, that the decorated function names."""
        return self._decorator(channel, concurrency=concurrency, routes=True)

    def around(self, hook: Function) -> Function:
        """Wrap every handler call in a generator that takes the message and yields once."""
        from shunter.dispatch.handler import as_context

        as_context(hook)
        self._refuse_while_running("A hook")
        self.hooks.append(hook)
        return hook

    def instrument(self) -> None:
        """Trace with OpenTelemetry: each send of this process carries its span, and each handler call has one."""
        from importlib.util import find_spec

        if find_spec("opentelemetry") is None:
            raise ConfigError('Tracing needs the opentelemetry-api package. Run: pip install "shunter[otel]"')
        from shunter.operations import tracing

        tracing.stamp_sends()
        if tracing.span not in self.hooks:
            self.hooks.insert(0, tracing.span)

    def send(
        self,
        channel: str,
        body: object,
        *,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        group: str | None = None,
        delay: Duration | None = None,
        ttl: Duration | None = None,
        id: str | None = None,
        connection: object = None,
    ) -> str:
        """Return the message's id once it is durable or, with `connection`, part of that transaction."""
        parcels = new_parcels((body,), self.brokers.clock(), type, headers, group, ttl, id, delay)
        if connection is not None:
            Sender(self.brokers).send_within(connection, channel, parcels, delay)
        elif errors := Sender(self.brokers).deliver(channel, parcels, delay):
            raise errors[0]
        return parcels[0].id

    def send_many(
        self,
        channel: str,
        bodies: Iterable[object],
        *,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        group: str | None = None,
        delay: Duration | None = None,
        ttl: Duration | None = None,
        connection: object = None,
    ) -> list[str]:
        """Return the ids. Atomic only with `connection`; otherwise a `SendError` lists what was `confirmed`."""
        clock, sender = self.brokers.clock, Sender(self.brokers)
        stream = parcel_stream(bodies, clock, type=type, headers=headers, group=group, ttl=ttl, delay=delay)
        if connection is None:
            return sender.send_many(channel, stream, delay)
        return sender.send_within(connection, channel, for_one_commit(stream, clock), delay)

    @contextmanager
    def receive(self, channel: str, *, max: int = 1, wait: Duration = 0) -> Iterator[Received]:
        """Up to `max` messages. A clean exit acknowledges all but those left unread; an exception fails each."""
        from shunter.runtime.receiving import Received

        messages = Received(self.brokers, channel)
        messages.fill(max, seconds(wait, "wait"))
        messages.keep_alive()
        try:
            yield messages
        except BaseException as error:
            messages.finish(error)
            raise
        messages.finish(None)

    def peek(self, channel: str) -> Iterator[Delivery]:
        """Look at what is ready, without taking it."""
        found = self.brokers.channel(channel)
        return self.brokers.of(found).browse(found)

    def status(self) -> dict[str, Stats]:
        return self.brokers.stats()

    def doctor(self) -> list[Trouble]:
        """What is wrong with the live system. Where messages wait unread, it watches them for up to 10 s."""
        from shunter.operations.doctor import doctor_of

        return doctor_of(self.brokers).watch(self.brokers)[1]

    def dead_letters(self, channel: str) -> DeadLetters:
        from shunter.deadletters import DeadLetters

        return DeadLetters(self.brokers, channel)

    def apply(self, *, reset: Collection[str] = (), by: str | None = None) -> list[str]:
        """Store the declared channels' settings on their brokers, even older ones, and say what stays as it was.

        What the file does not state is reset only for the channels that this app reads, and those in `reset`.
        """
        from shunter.assembly import channels_read, check_rules
        from shunter.operations.settings import kept_text, store_settings

        config, reset = self.config, [reset] if isinstance(reset, str) else reset
        check_rules(config)
        for name in reset:
            if name not in config.channels:
                raise UsageError(f'"{name}" is not in the rules file.{did_you_mean(name, config.channels)}')
        reads = channels_read(config, self.handlers) | set(reset)
        revisions = store_settings(self.brokers, config, reads, applying=True, by=by)
        self._record("apply", "", by, f"{len(config.channels)} channels")
        return [kept_text(revision, applying=True) for revision in revisions if revision.kept]

    def pause(self, channel: str, *, by: str | None = None) -> None:
        """Stop delivery in every worker, within a second. Sending goes on."""
        from shunter.runtime.pauses import pause

        pause(self.brokers, channel)
        self._record("pause", channel, by)

    def resume(self, channel: str, *, by: str | None = None) -> None:
        from shunter.runtime.pauses import resume

        resume(self.brokers, channel)
        self._record("resume", channel, by)

    def paused(self) -> dict[str, float]:
        """Each paused channel, and since when."""
        from shunter.runtime.pauses import paused

        return paused(self.brokers)

    def subscribe(
        self,
        router: str,
        to: str | Sequence[str],
        *,
        name: str | None = None,
        when: str | None = None,
        ttl: Duration | None = None,
        by: str | None = None,
    ) -> str:
        """Add a rule to a dynamic router, or renew the one of that name, which defaults to `to`."""
        from shunter.runtime import subscriptions

        found = subscriptions.dynamic_router(self.brokers, router)
        rule = subscriptions.new_rule(to, name, when)
        subscriptions.subscribe(self.brokers, found, rule, None if ttl is None else seconds(ttl, "ttl"))
        if ttl is None:  # One with an expiry is renewed all day, which would bury the other acts.
            self._record("subscribe", found.source, by, rule.name)
        return rule.name

    def unsubscribe(self, router: str, name: str, *, by: str | None = None) -> bool:
        """Whether there was such a subscription."""
        from shunter.runtime import subscriptions

        found = subscriptions.router_or_channel(self.brokers, router)
        if removed := subscriptions.unsubscribe(self.brokers, found, name):
            self._record("unsubscribe", found.source, by, name)
        return removed

    def subscriptions(self, router: str) -> list[Rule]:
        from shunter.runtime import subscriptions

        return subscriptions.subscriptions(
            self.brokers, subscriptions.router_or_channel(self.brokers, router)
        )

    def run(
        self,
        *,
        until_idle: bool = False,
        only: Collection[str] = (),
        watch: bool = False,
        grace: Duration = 25,
        on_start: Callable[[Worker], object] | None = None,
    ) -> Counter[str]:
        """Run routers and handlers until SIGTERM or Ctrl-C, and return how many were done, failed and dead."""
        assembly = self.assemble(only=only, watch=watch, grace=grace)
        worker = assembly.worker
        actions = {
            signal.SIGTERM: worker.stop,
            signal.SIGINT: lambda: worker.stop(at_once=worker.stopping),
            signal.SIGHUP: assembly.ask_for_reload,
        }
        with _on_signals(actions), assembly.start():
            if on_start:
                on_start(worker)
            worker.wait(until_idle=until_idle)
        return worker.counts()

    def start(self, *, only: Collection[str] = (), watch: bool = False, grace: Duration = 25) -> Worker:
        """Run on background threads until the worker is closed, or its `with` block ends."""
        return self.assemble(only=only, watch=watch, grace=grace).start()

    def assemble(
        self,
        *,
        only: Collection[str],
        watch: bool,
        grace: Duration,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Assembly:
        """A worker that has not started yet. `run`, `start` and their twins are the ways to use one."""
        from shunter.assembly import Assembly

        assembly = Assembly(
            self.brokers,
            self.reread,
            list(self.handlers),
            list(self.hooks),
            only=[only] if isinstance(only, str) else only,
            watch=watch,
            grace=seconds(grace, "grace"),
            loop=loop,
        )
        self._workers.add(assembly.worker)
        return assembly

    def reread(self) -> Config:
        """The configuration as the rules file has it now. Nothing changes until somebody adopts it."""
        path = self.config.path
        return self._completed(load(path, broker=self._keys.get("broker"))) if path else self.config

    def close(self) -> None:
        """Free the connections. The next use opens new ones."""
        self.brokers.close()

    def __enter__(self) -> App:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _completed(self, config: Config) -> Config:
        """A file's configuration with what this program adds to it."""
        return replace(
            config,
            broker=from_keys(**self._keys).broker if self._keys else config.broker,
            channels={**config.channels, **self._channels},
            routers={**config.routers, **self._routers},
        )

    def _extend(self, what: str, own: dict[str, Any], declared: Channel | Router) -> None:
        existing = getattr(self.config, f"{what}s")
        if existing.get(declared.name, declared) != declared:
            raise ConfigError(f'The {what} "{declared.name}" is declared twice. Keep one.', _caller(3))
        if isinstance(declared, Channel):
            check(replace(self.config, channels={declared.name: declared}, routers={}))
        own[declared.name] = declared
        self.brokers.adopt(replace(self.config, **{f"{what}s": {**existing, declared.name: declared}}))

    def _decorator(self, channel: str, **options: Any) -> Callable[[Function], Function]:
        from shunter.dispatch.handler import Handler, check_beside

        if not isinstance(channel, str):
            raise ConfigError('Name the channel to read, as in @app.handler("kfz").', _caller(3))

        def register(function: Function) -> Function:
            handler = Handler(function, channel, **options)
            self._refuse_while_running(f"The handler {handler.name}")
            check_beside(handler, self.handlers)
            self.handlers.append(handler)
            return function

        return register

    def _refuse_while_running(self, what: str) -> None:
        if any(not worker.stopping for worker in self._workers):
            raise ConfigError(
                f"{what} was added after the worker started, and would never be called. "
                "Import it before app.start() or app.run().",
                _caller(3),
            )

    def _record(self, act: str, channel: str, by: str | None, detail: str = "") -> None:
        from shunter.deadletters import audit

        audit.record(self.brokers, act, channel, detail, by)


def _caller(depth: int = 2) -> str:
    frame = sys._getframe(depth)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextmanager
def _on_signals(actions: Mapping[signal.Signals, Callable[[], None]]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        actions = {}
    pid = os.getpid()

    def act(caught: int, _: object) -> None:
        if os.getpid() == pid:
            actions[signal.Signals(caught)]()
        else:  # A process that a handler has forked, which has no worker to stop.
            signal.signal(caught, signal.SIG_DFL)
            signal.raise_signal(caught)

    before = {number: signal.signal(number, act) for number in actions}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
