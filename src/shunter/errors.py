"""Every exception of ours. The type tells whose fault it is; the text names the place and the cure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import ClassVar, Literal

Reason = Literal[
    "no-route",
    "ambiguous",
    "invalid",
    "no-receiver",
    "failed",
    "rejected",
    "crashed",
    "expired",
    "too-large",
    "overflow",
    "loop",
]


class ShunterError(Exception):
    """The root of all our errors."""


class UsageError(ShunterError, ValueError):
    """The call or its input is wrong, and repeating it cannot help. Commands exit with 2."""


class ConfigError(UsageError):
    """The rules file, or its twin in Python, is wrong."""

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(f"{where}: {problem}" if where else problem)


class Unsupported(UsageError):
    """This broker cannot keep the promise that a setting or call asks for."""


class UnreadableBody(ShunterError, ValueError):
    """A body is not the JSON or XML that it has to be."""


class SendError(ShunterError):
    """A message was not confirmed. After `send_many`, `confirmed` lists the ids of those that were."""

    confirmed: Sequence[str] = ()


class Refused(SendError):
    """A channel will not take a message. One that is already in flight dies there for `reason`."""

    reason: ClassVar[Reason]


class UnknownChannel(Refused, UsageError):
    reason = "no-receiver"


class InvalidMessage(Refused, UsageError):
    reason = "invalid"


class MessageTooLarge(Refused):
    reason = "too-large"


class ChannelFull(Refused):
    reason = "overflow"


class BrokerError(SendError):
    """The broker is unreachable or failed. With `outcome_unknown`, the write may have taken effect."""

    def __init__(self, problem: str, *, outcome_unknown: bool = False) -> None:
        super().__init__(problem)
        self.outcome_unknown = outcome_unknown


class TransactionError(ShunterError):
    """A transaction was used in a way that would part its work from its acknowledgement."""


class WorkerError(ShunterError):
    """A worker cannot go on."""


class Reject(Exception):
    """Raise this in a handler to send the message straight to the dead letters."""


class Retry(Exception):
    """Raise this in a handler to get the message again later, without spending an attempt."""

    def __init__(self, after: float | timedelta | str | None = None) -> None:
        super().__init__(after)
        self.after = after


class Unavailable(Exception):
    """Raise this in a handler when something that it needs is down. The channel waits, and spends no attempt."""

    def __init__(self, why: str = "", after: float | timedelta | str | None = None) -> None:
        super().__init__(why)
        self.after = after


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space, or nothing if no name is close."""
    from difflib import get_close_matches

    by_folded = {name.casefold(): name for name in known}
    close = get_close_matches(word[:200].casefold(), by_folded, n=1)
    return f' Did you mean "{by_folded[close[0]]}"?' if close else ""
