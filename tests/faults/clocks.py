"""The clocks of the processes under test, and the one that times their recovery."""

import hashlib
import mmap
import time

from tests.faults.plan import ROLES


def offsets(folder):
    """How many seconds each process's clock is ahead, in the order of ROLES, in a file that all of them map."""
    with open(folder / "clocks", "a+b") as file:
        file.truncate(8 * len(ROLES))
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


class Stopwatch:
    """Keeps real time on an idle machine, and runs slower on a busy one, just as the work that it times does.

    At each `tick` it computes for a moment, and counts the time since the last one by the share of a core that it got.
    """

    _SAMPLE = bytes(1_000_000)  # Hashing so much releases the interpreter lock.

    def __init__(self):
        self.seconds = 0.0
        self._ticked_at = time.monotonic()

    def tick(self):
        began, used = time.monotonic(), time.thread_time()
        while time.thread_time() - used < 0.02:
            hashlib.sha512(self._SAMPLE)
        now = time.monotonic()
        self.seconds += (now - self._ticked_at) * (time.thread_time() - used) / (now - began)
        self._ticked_at = now
