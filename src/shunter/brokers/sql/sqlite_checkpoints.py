"""Keeping checkpoints inside our write lock, although callers commit outside it.

SQLite before 3.51.3 can corrupt a file when a checkpoint starts on a log that is already copied whole,
and another connection restarts that log at the same moment. We cannot hold a lock around a caller's
commit, which comes after our call has returned. We do not need to, as long as every checkpoint
- runs under our write lock, and
- follows a commit of its own in the same turn, which leaves pages that no other checkpoint can have copied.

SQLite's automatic checkpoints on our own connections do both. Those on a caller's are switched off.
"""

from __future__ import annotations

import sqlite3
import threading
import time
from contextlib import closing, suppress

from shunter.brokers.sql.sqlite import SqliteDatabase
from shunter.connections import Borrowed
from shunter.errors import ShunterError

LONG_LOG = 2000  # In pages. Where a worker runs, its own commits keep the log near half of this.
_LOOK_EVERY = 0.1
_HEADER, _FRAME_HEADER = 32, 24  # In bytes, by SQLite's file format.

_keepers: dict[str, threading.Thread] = {}


def has_race(version: tuple[int, int, int]) -> bool:
    return not (version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45))


def take_over(caller: Borrowed, path: str) -> None:
    """From now on, we run the checkpoints that this connection would have run."""
    if not has_race(sqlite3.sqlite_version_info):
        return
    caller.execute("PRAGMA wal_autocheckpoint = 0")
    keeper = _keepers.get(path)
    if keeper is None or not keeper.is_alive():
        keeper = threading.Thread(target=_keep_short, args=(path,), name="shunter-log", daemon=True)
        _keepers[path] = keeper
        keeper.start()


def _keep_short(path: str) -> None:
    # The caller's connection may outlast the App, so this thread has connections of its own.
    database = SqliteDatabase(f"sqlite:///{path}", create=False, clock=time.time)
    with suppress(FileNotFoundError):  # The last connection to close has removed the log.
        while True:
            if is_long(f"{path}-wal"):
                with suppress(ShunterError), closing(database):
                    database.restart_log(timeout=1)
            time.sleep(_LOOK_EVERY)


def is_long(log: str) -> bool:
    """The file keeps its size when the log restarts. Only the pages in use carry its header's salt."""
    with open(log, "rb", buffering=0) as file:  # SQLite holds no lock on this file that closing would drop.
        header = file.read(_HEADER)
        page_size, salt = int.from_bytes(header[8:12], "big"), header[16:24]
        file.seek(_HEADER + LONG_LOG * (_FRAME_HEADER + page_size))
        return bool(salt) and file.read(_FRAME_HEADER)[8:16] == salt
