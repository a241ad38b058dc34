"""Start a worker process on the rules that its predecessor ran, whatever the file has since become.

A reload that was refused leaves a file that no new process may start on. The successor therefore starts
on the last rules that were accepted, and takes up the file as a reload.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from shunter.config import load
from shunter.config.model import Config


class EarlyReload:
    """Keeps a SIGHUP that comes while a process starts, which would otherwise end it or go unheard."""

    def __init__(self) -> None:
        self.asked = False
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "asked", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    def pass_on(self) -> None:
        """Call this once the worker has put its own signal handlers in place."""
        if self.asked:
            signal.raise_signal(signal.SIGHUP)


def save_rules(file: Path, config: Config) -> None:
    draft = file.with_suffix(".new")
    with suppress(OSError):  # A full disk must not end the worker.
        draft.write_bytes(msgspec.msgpack.encode({config.path: config.text} if config.path else {}))
        draft.replace(file)


@contextmanager
def saved_rules(file: Path) -> Iterator[None]:
    """Load the saved rules in place of their file. They serve once, in case the program no longer fits them."""
    with suppress(FileNotFoundError):
        load.substitutes.update(msgspec.msgpack.decode(file.read_bytes(), type=dict[str, str]))
        os.remove(file)
    try:
        yield
    finally:
        load.substitutes.clear()
