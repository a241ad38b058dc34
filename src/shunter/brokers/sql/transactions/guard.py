"""The rules that every handler's connection keeps, whatever its driver."""

from __future__ import annotations

import logging
import threading
from typing import NoReturn

from shunter.errors import BrokerError, Retry, TransactionError

_log = logging.getLogger("shunter.sql")
_PAUSE_AFTER_OUTAGE = 1.0


def ended_early() -> TransactionError:
    return TransactionError(
        "An SQL error that the handler caught has undone its transaction, which cannot go on or commit. "
        "Let the error out, or put the statement in a savepoint."
    )


class Guard:
    """Whether a transaction may go on. A handler that catches a fault still cannot commit."""

    __slots__ = ("fault", "over", "turn")

    def __init__(self) -> None:
        self.fault: Exception | None = None
        self.over = False
        self.turn = threading.RLock()  # A handler may have threads, and may leave some behind.

    def check(self) -> None:
        if self.over:
            raise TransactionError(
                "This transaction ended with its handler. Do not keep tx or its connection."
            )
        if self.fault:
            raise self.fault

    def fail(self, fault: Exception) -> NoReturn:
        self.check()
        self.fault = fault
        raise fault

    def postpone(self, outage: BrokerError) -> NoReturn:
        """Fail for a fault of the database, on which the message must not spend an attempt."""
        if not isinstance(self.fault, Retry):
            _log.warning("A Transaction met an outage, and its message will be tried again: %s", outage)
            self.fault = Retry(_PAUSE_AFTER_OUTAGE)
        raise self.fault from outage

    def refuse(self, what: str) -> NoReturn:
        self.fail(
            TransactionError(
                f"{what} is not allowed on a handler's transaction, which commits with the acknowledgement. "
                "Return to commit, raise to roll back, or use a savepoint to undo a part."
            )
        )
