"""The stage that routes by rules, on the pump's own thread."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from shunter.brokers.registry import Brokers
from shunter.brokers.sql.store import History
from shunter.errors import UnknownChannel
from shunter.message import Delivery
from shunter.outcomes import ACK, Outcome, Settlement, is_refusal
from shunter.runtime.subscriptions import LiveRules

_LARGEST_BATCH = 1000
_SMALLEST_BATCH = 10
_BATCH_SECONDS = 0.25


class RouterStage:
    kind = "router"
    runs_user_code = False

    def __init__(self, rules: LiveRules, brokers: Brokers) -> None:
        self.rules = rules  # Swapped whole by a reload, which so takes effect between batches.
        self.busy_seconds = 0.0
        self._brokers = brokers
        self._decided: Settlement = {}
        self._batch = _LARGEST_BATCH
        self._asked_at = 0.0

    @property
    def name(self) -> str:
        return self.rules.compiled.router.name

    @property
    def version(self) -> str:
        return self.rules.compiled.version

    @property
    def code_version(self) -> str:
        return self.rules.file_version

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def room(self) -> int:
        self._asked_at = monotonic()
        return self._batch

    def accept(self, deliveries: list[Delivery]) -> None:
        # Read after the batch was taken, so a subscription counts for all that was sent after it.
        rules, started = self.rules.refresh(), monotonic()
        decided = rules.route(
            deliveries, self._brokers.clock(), {name: self._depth(name) for name in rules.watched}
        )
        if keep := rules.router.history:
            history = History(self._brokers.require_store("history"))
            for outcome, group in decided.items():
                history.record(group, outcome, keep)
        self._decided = decided
        now = monotonic()
        self.busy_seconds += now - started
        # Costly rules, or a handler that hogs the interpreter, must not make one batch take long.
        slow = now - self._asked_at > _BATCH_SECONDS
        self._batch = max(self._batch // 2, _SMALLEST_BATCH) if slow else min(self._batch * 2, _LARGEST_BATCH)
        self._wake()

    def finished(self) -> Settlement:
        settlement, self._decided = self._decided, {}
        return settlement

    def declines(self, outcome: Outcome) -> bool:
        return outcome == ACK or is_refusal(outcome)  # A router acknowledges only what it drops.

    def recall(self, settlement: Settlement) -> None:
        """Nothing waits here: a batch is decided as it is accepted."""

    def longest_running(self) -> None:
        return None

    def close(self) -> None:
        """It holds nothing."""

    def _depth(self, name: str) -> int:
        try:
            channel = self._brokers.channel(name)
        except UnknownChannel:
            return 0
        return self._brokers.of(channel).depth(channel)
