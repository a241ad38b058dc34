"""`run --workers`: keep several worker processes going, and pass signals on to them."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import TypeVar

from shunter.cli.output import note
from shunter.dispatch.processes import when_parent_ends
from shunter.errors import BrokerError, ShunterError, UsageError

log = logging.getLogger("shunter")

Job = TypeVar("Job")

# A child says these with codes that a handler is unlikely to exit with.
_BAD_USAGE, _NO_BROKER = os.EX_CONFIG, os.EX_UNAVAILABLE
_LONGEST_PAUSE = 10.0
_STEADY_AFTER = 10.0


def supervise(work: Callable[[Job], None], job: Job, count: int, *, until_idle: bool) -> int:
    """Returns the exit code: 0 after a stop or when all are idle, 1 for no broker at start, 2 for a wrong set-up."""
    running: dict[int, tuple[BaseProcess, float]] = {}
    due = dict.fromkeys(range(count), 0.0)
    pauses = dict.fromkeys(range(count), 0.0)
    restarted: set[int] = set()
    stopping, code = False, 0

    def pass_on(number: int, _: object = None) -> None:
        nonlocal stopping
        stopping |= number != signal.SIGHUP  # A terminal sends Ctrl-C to the children as well.
        for process, _since in list(running.values()):
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGHUP if number == signal.SIGHUP else signal.SIGTERM)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    while running or (due and not stopping):
        for slot in [slot for slot, at in due.items() if at <= monotonic() and not stopping]:
            # A child inherits the block, so a reload that comes while it starts waits for it.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            process = multiprocessing.get_context("spawn").Process(target=_child, args=(work, job, slot))
            process.start()
            running[slot] = process, monotonic()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
            del due[slot]
            if stopping:
                process.terminate()
        wait([each.sentinel for each, _ in running.values()], timeout=0.1)
        for slot, (ended, since) in list(running.items()):
            if ended.is_alive():
                continue
            del running[slot]
            # A set-up that has run before is not wrong for the others, whatever has happened to it since.
            hopeless = ended.exitcode in (_BAD_USAGE, _NO_BROKER) and slot not in restarted
            if hopeless and not stopping:
                code = 2 if ended.exitcode == _BAD_USAGE else 1
                pass_on(signal.SIGTERM)
            elif not stopping and (ended.exitcode or not until_idle):
                restarted.add(slot)
                steady = monotonic() - since > _STEADY_AFTER
                pauses[slot] = 0.0 if steady else min(2 * pauses[slot] + 0.05, _LONGEST_PAUSE)
                due[slot] = monotonic() + pauses[slot]
                log.warning("worker %s ended with code %s, and is started again", ended.pid, ended.exitcode)
    return code


def _child(work: Callable[[Job], None], job: Job, slot: int) -> None:
    os.environ["SHUNTER_WORKER"] = str(slot)
    when_parent_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        work(job)
    except ShunterError as error:
        note(str(error))
        sys.exit(
            _BAD_USAGE
            if isinstance(error, UsageError)
            else _NO_BROKER
            if isinstance(error, BrokerError)
            else 1
        )
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
