"""`app.aio`: awaitable twins that delegate to the App, and never block the event loop."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from shunter.connections import call_with, in_thread
from shunter.durations import seconds
from shunter.message import Parcel
from shunter.parcels import Duration, new_parcels
from shunter.runtime.receiving import Received
from shunter.runtime.worker import Worker
from shunter.sender import Sender

if TYPE_CHECKING:
    from shunter.app import App

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_Lane = tuple[asyncio.AbstractEventLoop, str, float]
_Waiting = list[tuple[Parcel, "asyncio.Future[None]"]]


def _twin(method: Callable[Arguments, Result]) -> Callable[Arguments, Awaitable[Result]]:
    return partial(asyncio.to_thread, method)


class AsyncApp:
    def __init__(self, app: App) -> None:
        self._app = app
        self._waiting: dict[_Lane, _Waiting] = {}
        self._flushers: set[asyncio.Task[None]] = set()
        self.apply = _twin(app.apply)
        self.close = _twin(app.close)
        self.doctor = _twin(app.doctor)
        self.pause = _twin(app.pause)
        self.paused = _twin(app.paused)
        self.resume = _twin(app.resume)
        self.status = _twin(app.status)
        self.subscribe = _twin(app.subscribe)
        self.subscriptions = _twin(app.subscriptions)
        self.unsubscribe = _twin(app.unsubscribe)

    async def send(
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
        """As `App.send`. Sends that wait at the same time go to the broker together."""
        parcels = new_parcels((body,), self._app.brokers.clock(), type, headers, group, ttl, id, delay)
        if connection is not None:
            sender = Sender(self._app.brokers)
            await call_with(connection, lambda usable: sender.send_within(usable, channel, parcels, delay))
            return parcels[0].id
        loop = asyncio.get_running_loop()
        lane = loop, channel, seconds(delay, "delay") if delay else 0.0
        if lane not in self._waiting:
            self._waiting[lane] = []
            self._flushers.add(flusher := loop.create_task(self._flush(lane)))
            flusher.add_done_callback(partial(self._close_lane, lane, self._waiting[lane]))
        confirmed = loop.create_future()
        self._waiting[lane].append((parcels[0], confirmed))
        await confirmed
        return parcels[0].id

    async def send_many(
        self, channel: str, bodies: Iterable[object], *, connection: object = None, **options: Any
    ) -> list[str]:
        send = partial(self._app.send_many, channel, bodies, **options)
        if connection is None:
            return await asyncio.to_thread(send)
        return await call_with(connection, lambda usable: send(connection=usable))

    @asynccontextmanager
    async def receive(self, channel: str, *, max: int = 1, wait: Duration = 0) -> AsyncIterator[Received]:
        messages = await asyncio.to_thread(Received, self._app.brokers, channel)
        try:
            await in_thread(partial(messages.fill, max, seconds(wait, "wait")))
            messages.keep_alive()
            yield messages
        except BaseException as error:
            await asyncio.to_thread(messages.finish, error)
            raise
        await asyncio.to_thread(messages.finish, None)

    def peek(self, channel: str) -> AsyncView:
        return AsyncView(_lazily(partial(self._app.peek, channel)))

    def dead_letters(self, channel: str) -> AsyncView:
        return AsyncView(self._app.dead_letters(channel))

    @asynccontextmanager
    async def start(
        self, *, only: Collection[str] = (), watch: bool = False, grace: Duration = 25
    ) -> AsyncIterator[AsyncWorker]:
        """Run for the length of an `async with` block, such as a lifespan. Async handlers use this loop."""
        assembly = self._app.assemble(only=only, watch=watch, grace=grace, loop=asyncio.get_running_loop())
        starting = asyncio.ensure_future(asyncio.to_thread(assembly.start))
        try:
            yield AsyncWorker(await asyncio.shield(starting))
        finally:
            assembly.worker.stop()
            await asyncio.wait([starting])
            await asyncio.to_thread(assembly.worker.close)

    async def run(self, *, until_idle: bool = False, **options: Any) -> Counter[str]:
        """Run until cancelled, which lets running handlers finish. Installs no signal handlers."""
        async with self.start(**options) as worker:
            await worker.wait(until_idle=until_idle)
        counts: Counter[str] = worker.counts()
        return counts

    async def _flush(self, lane: _Lane) -> None:
        _, channel, delay = lane
        waiting = self._waiting[lane]
        while batch := waiting[:]:
            parcels = [parcel for parcel, _ in batch]
            errors: Mapping[int, Exception]
            try:
                errors = await asyncio.to_thread(Sender(self._app.brokers).deliver, channel, parcels, delay)
            except Exception as error:
                errors = dict.fromkeys(range(len(batch)), error)
            del waiting[: len(batch)]
            for at, (_, confirmed) in enumerate(batch):
                if confirmed.done():
                    continue
                if at in errors:
                    confirmed.set_exception(errors[at])
                else:
                    confirmed.set_result(None)
        del self._waiting[lane]

    def _close_lane(self, lane: _Lane, waiting: _Waiting, flusher: asyncio.Task[None]) -> None:
        self._flushers.discard(flusher)
        if flusher.cancelled():
            del self._waiting[lane]
            for _, confirmed in waiting:
                confirmed.cancel()


class AsyncWorker:
    """A running worker. Its two methods that block are awaited here, and the others are plain calls."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.close = _twin(worker.close)

    async def wait(self, *, until_idle: bool = False) -> None:
        await in_thread(partial(self._worker.wait, until_idle=until_idle))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


class AsyncView:
    """Something iterable whose methods block, for use with `await` and `async for`."""

    def __init__(self, blocking: Any) -> None:
        self._blocking = blocking

    def where(self, **filters: Any) -> AsyncView:
        return AsyncView(self._blocking.where(**filters))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._blocking, name)

        async def call(*arguments: Any, **options: Any) -> Any:
            result = await asyncio.to_thread(found, *arguments, **options)
            blocks = isinstance(result, (Iterator, type(self._blocking)))
            return AsyncView(result) if blocks else result

        return call if callable(found) else found

    async def __aiter__(self) -> AsyncIterator[Any]:
        entries = _lazily(lambda: self._blocking)
        while page := await asyncio.to_thread(lambda: list(islice(entries, 100))):
            for entry in page:
                yield entry


def _lazily(open_entries: Callable[[], Iterable[Result]]) -> Iterator[Result]:
    yield from open_entries()
