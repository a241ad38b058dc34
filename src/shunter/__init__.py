"""Route messages by rules, dispatch them to handlers, and mend every failure."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would slow down `shunter --help`.
if TYPE_CHECKING:
    from shunter.app import App
    from shunter.dispatch.transaction import Transaction
    from shunter.errors import Reject, Retry, ShunterError, Unavailable
    from shunter.idempotency import forget, once
    from shunter.message import DeadLetter, Message

__all__ = [
    "App",
    "DeadLetter",
    "Message",
    "Reject",
    "Retry",
    "ShunterError",
    "Transaction",
    "Unavailable",
    "forget",
    "once",
]

_HOMES = {
    "App": "app",
    "DeadLetter": "message",
    "Message": "message",
    "Reject": "errors",
    "Retry": "errors",
    "ShunterError": "errors",
    "Transaction": "dispatch.transaction",
    "Unavailable": "errors",
    "forget": "idempotency",
    "once": "idempotency",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shunter' has no attribute {name!r}")
    return getattr(import_module(f"shunter.{_HOMES[name]}"), name)
