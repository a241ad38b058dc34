"""Turns at SQLite's only writer.

SQLite's own busy handler polls, and starves writers for seconds. A lock on a file of our own queues
them in the kernel. It also keeps checkpoints apart: `sqlite_checkpoints` says why.
"""

from __future__ import annotations

import fcntl
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

Renewal = tuple[int, list[int], float]  # A token, its refs, and the new end of their lease.

_RENEWAL = msgspec.json.Decoder(Renewal)
_holders: dict[str, int] = {}  # The thread that holds each file's lock, whichever broker it came through.


class WriteLock:
    def __init__(self, path: str, create: Callable[[str], None]) -> None:
        self._path = path
        self._create = create
        self._file = -1
        self.forget()

    def forget(self) -> None:
        """Start afresh. After a fork, the child's descriptor would keep a dead parent's lock alive."""
        if self._file >= 0:
            os.close(self._file)
        self._file = -1
        self._turn = threading.Lock()
        self._guard = threading.Lock()
        self._pending: threading.Event | None = None
        self._wanted = False
        self._read = 0  # How much of the file `renewals` has read.

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def held_by_this_thread(self) -> bool:
        return _holders.get(self._path) == threading.get_ident()

    def acquire(self, timeout: float) -> bool:
        if not self._turn.acquire(False):
            deadline = time.monotonic() + timeout
            if not self._turn.acquire(True, max(timeout, 0)):
                return False
            timeout = deadline - time.monotonic()
        locked = False
        try:
            locked = self._lock_at_once() or self._lock_within(timeout)
        finally:
            if locked:
                _holders[self._path] = threading.get_ident()
            else:
                self._turn.release()
        return locked

    def release(self) -> None:
        _holders.pop(self._path, None)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._turn.release()

    def close(self) -> None:
        if self._turn.acquire(False):
            with self._guard:
                if self._pending is None and self._file >= 0:
                    os.close(self._file)
                    self._file = -1
            self._turn.release()

    def _open(self) -> int:
        self._create(self._path)
        return os.open(self._path, os.O_RDWR)

    def _lock_at_once(self) -> bool:
        if self._pending is not None:
            return False
        if self._file < 0:
            self._file = self._open()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _lock_within(self, timeout: float) -> bool:
        # `flock` has no timeout, so a thread waits in it. If we give up, the next caller adopts that wait.
        with self._guard:
            self._wanted = True
            if self._pending is None:
                self._pending = threading.Event()
                threading.Thread(target=self._wait, name="shunter-write-lock", daemon=True).start()
            granted = self._pending
        locked = False
        try:
            locked = granted.wait(timeout)
        finally:
            with self._guard:
                self._wanted = False
                if granted.is_set() and not locked:
                    fcntl.flock(self._file, fcntl.LOCK_UN)
        return locked

    def _wait(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        with self._guard:
            if self._wanted and self._pending is not None:
                self._pending.set()
            else:
                fcntl.flock(self._file, fcntl.LOCK_UN)
            self._pending = None

    def leave_renewals(self, renewals: list[Renewal]) -> None:
        """Leave them in the lock file for whoever writes next, so that no lease ends for want of a turn."""
        with open(self._path, "ab", buffering=0) as file:
            file.write(b"\n" + msgspec.json.Encoder().encode_lines(renewals))

    def renewals(self) -> list[Renewal]:
        """The latest of those that were left. Call `clear_renewals` once they are committed."""
        length = os.lseek(self._file, 0, os.SEEK_END)
        text = os.pread(self._file, length, 0) if length else b""
        self._read = text.rfind(b"\n") + 1
        latest = {}
        for line in text[: self._read].split():
            with suppress(msgspec.DecodeError):  # Cut short by a full disk or a power cut.
                token, refs, _ = renewal = _RENEWAL.decode(line)
                latest[token, tuple(refs)] = renewal
        return list(latest.values())

    def clear_renewals(self) -> None:
        read, self._read = self._read, 0
        if read and os.lseek(self._file, 0, os.SEEK_END) == read:
            os.ftruncate(self._file, 0)
        elif read:
            # Left there, they would slow each write, which would make others leave still more.
            with suppress(OSError):
                os.pwrite(self._file, b"\n" * read, 0)


os.register_at_fork(after_in_child=_holders.clear)
