"""Call one handler on one job, and say what becomes of each of the job's messages.

A job is one message, or several for a batch handler. Whatever the user's code does, each message
gets exactly one outcome.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from shunter import django_support
from shunter.brokers.admission import EXPIRED
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel
from shunter.dispatch import transaction
from shunter.dispatch.binding import binding_for
from shunter.dispatch.choice import chosen_route
from shunter.dispatch.handler import Handler, as_context
from shunter.dispatch.retry import after_crash, after_exception
from shunter.message import Delivery, Message
from shunter.outcomes import ACK, COMMITTED, RELEASE, Outcome

log = logging.getLogger("shunter")

Job = Sequence[Delivery]
Results = list[tuple[Delivery, Outcome]]


def withdraw_cancellation() -> bool:
    """Whether somebody cancelled this task, as a program does at its end. Python 3.10 cannot tell."""
    task: Any = asyncio.current_task()
    cancelled = hasattr(task, "cancelling") and task.cancelling() > 0
    while cancelled and task.uncancel():
        pass
    return cancelled


class Performer:
    def __init__(self, handler: Handler, channel: Channel, brokers: Brokers, hooks: Sequence[Any]) -> None:
        self.handler = handler
        self.channel = channel
        self.brokers = brokers
        self.hooks = hooks
        self._arounds = [as_context(hook) for hook in hooks]
        self._beside_django = django_support.has_orm()
        if self._beside_django and not handler.is_async:
            self._arounds.insert(0, django_support.like_a_request)
        annotation, self._extras = handler.parameters()
        try:
            self._bind = binding_for(annotation)
        except (TypeError, NameError) as error:
            raise handler.error(f"has an annotation that no body can be decoded into: {error}") from None
        self.transactional = transaction.Transaction in self._extras.values()
        if self.transactional:
            broker = brokers.of(channel)
            broker.transaction().rollback()  # Refuses a broker that has no transactions.
            if handler.is_async:
                transaction.check_async(broker)

    def perform(self, job: Job) -> Results:
        results, live, argument = self._decode(job)
        if live:
            returned = None
            try:
                if self._arounds:
                    with self._wrapped(live):
                        returned = self._call(live[0], argument)
                else:
                    returned = self._call(live[0], argument)
                self._judge(results, live, returned)
            except BaseException as error:
                self._fail(results, live, error, committed=self.transactional and returned)
        return results

    async def perform_async(self, job: Job) -> Results:
        results, live, argument = self._decode(job)
        if live:
            returned = None
            try:
                if self._beside_django:
                    await django_support.close_old_async_connections()
                if self._arounds:
                    with self._wrapped(live):
                        returned = await self._start(live[0], argument)
                else:
                    returned = await self._start(live[0], argument)
                self._judge(results, live, returned)
            except BaseException as error:
                if withdraw_cancellation() and isinstance(error, asyncio.CancelledError):
                    results += [(delivery, after_crash(delivery, alone=False)) for delivery in live]
                else:
                    self._fail(results, live, error, committed=self.transactional and returned)
        return results

    def _decode(self, job: Job) -> tuple[Results, list[Delivery], Any]:
        """The outcomes of those that get no further, the others, and the handler's argument."""
        results: Results = []
        live, arguments = [], []
        for delivery in job:
            if delivery.expires_at is not None and delivery.has_expired(self.brokers.clock()):
                results.append((delivery, EXPIRED))
                continue
            try:
                arguments.append(self._bind(delivery))
                live.append(delivery)
            except BaseException as error:
                self._fail(results, [delivery], error)
        return results, live, arguments[0] if live and self.handler.batch is None else arguments

    def _call(self, delivery: Delivery, argument: Any) -> Any:
        if not self._extras:
            return self.handler.function(argument)
        if not self.transactional:
            return self._call_with_extras(delivery, argument, None)

        def call(tx: transaction.Transaction) -> None:
            self._check_returned(self._call_with_extras(delivery, argument, tx))

        return transaction.call_within(self.brokers, delivery, call)

    def _start(self, delivery: Delivery, argument: Any) -> Any:
        if self.transactional:

            async def call(tx: transaction.Transaction) -> None:
                self._check_returned(await self._limited(self._call_with_extras(delivery, argument, tx)))

            return transaction.await_within(self.brokers, delivery, call)
        return self._limited(self._call(delivery, argument))

    def _limited(self, call: Any) -> Any:
        return call if self.handler.timeout is None else asyncio.wait_for(call, self.handler.timeout)

    def _call_with_extras(self, delivery: Delivery, argument: Any, tx: transaction.Transaction | None) -> Any:
        extras = {name: delivery if kind is Message else tx for name, kind in self._extras.items()}
        return self.handler.function(argument, **extras)

    @contextmanager
    def _wrapped(self, messages: Job) -> Iterator[None]:
        failure = None
        with ExitStack() as stack:
            for around in self._arounds:
                for message in messages:
                    stack.enter_context(around(message))
            try:
                yield
            except BaseException as error:
                failure = error
                raise
        # An error tracker that forgets to raise again must not acknowledge the message.
        if failure is not None:
            raise failure

    def _judge(self, results: Results, live: Job, returned: Any) -> None:
        if self.transactional:
            results.append((live[0], COMMITTED if returned else RELEASE))
            return
        if returned is not None:
            self._check_returned(returned)
        if self.handler.routes:
            results.append((live[0], chosen_route(self.brokers, self.channel, self.handler.name, returned)))
        elif returned is None or self.handler.batch is None:
            for delivery in live:
                results.append((delivery, ACK))
        else:
            results += self._each_outcome(live, returned)

    def _each_outcome(self, live: Job, returned: Any) -> Results:
        if not (
            isinstance(returned, (list, tuple))
            and len(returned) == len(live)
            and all(entry is None or isinstance(entry, BaseException) for entry in returned)
        ):
            raise TypeError(
                f"{self.handler.name} must return None, or a list with None or an exception "
                f"for each of its {len(live)} messages"
            )
        judge = partial(after_exception, self.channel)
        return [
            (delivery, ACK if error is None else judge(delivery, error))
            for delivery, error in zip(live, returned, strict=True)
        ]

    def _check_returned(self, returned: Any) -> None:
        """Raise if what a handler returned says that its work has not been done."""
        if returned is None:
            return
        if issubclass(returned if isinstance(returned, type) else type(returned), BaseException):
            raise returned
        if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            raise TypeError(f"{self.handler.name} returned a generator, which nobody runs. Remove the yield")
        if inspect.isawaitable(returned):
            if inspect.iscoroutine(returned):
                returned.close()
            raise TypeError(
                f"{self.handler.name} returned something that it did not await. "
                "Await it, and make the outermost wrapper async def"
            )

    def _fail(
        self, results: Results, deliveries: Job, error: BaseException, committed: object = False
    ) -> None:
        if committed:
            log.error("a hook raised after %s had committed", self.handler.name, exc_info=error)
            results.append((deliveries[0], COMMITTED))
            return
        log.debug("handler %s raised", self.handler.name, exc_info=error)
        results += [(delivery, after_exception(self.channel, delivery, error)) for delivery in deliveries]
