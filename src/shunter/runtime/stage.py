"""What a pump needs of whatever decides about its messages: a router, or a dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from shunter.message import Delivery
from shunter.outcomes import Outcome, Settlement


class Stage(Protocol):
    """Every delivery that is accepted comes back exactly once, from `finished` or `recall`."""

    @property
    def kind(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def code_version(self) -> str:
        """Equal in two workers only if they take the same messages. Subscriptions reach all by themselves."""

    @property
    def runs_user_code(self) -> bool: ...

    @property
    def busy_seconds(self) -> float: ...

    def start(self, wake: Callable[[], None]) -> None:
        """`wake` tells the pump that there are outcomes, or room."""

    def room(self) -> int: ...

    def accept(self, deliveries: list[Delivery]) -> None: ...

    def finished(self) -> Settlement: ...

    def declines(self, outcome: Outcome) -> bool:
        """Whether the outcome means only that this version has no use for the message."""

    def recall(self, settlement: Settlement) -> None:
        """Add a release for each message that has not started."""

    def longest_running(self) -> tuple[Delivery, float] | None: ...

    def close(self) -> None: ...
