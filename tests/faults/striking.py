"""What all faults have in common. Each strikes, lasts a while and heals, on a thread of its own."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.faults.plan import PATIENCE


class Fault(NamedTuple):
    name: str
    target: str  # One, or several with commas between them. Faults overlap, unless they share a target.
    strike: Callable  # It returns False if it found nothing to strike.
    once: bool = False  # It takes so long that a round plays it no more often.

    @property
    def targets(self):
        return set(self.target.split(", "))


class Stalled(Exception):
    """A fault waited in vain for the service to do its part."""


class Striker:
    """The base of a family of faults, whose `deck` lists those that the site can have."""

    def __init__(self, plan, site, crew, audit, ledger, folder):
        self._plan, self._site, self._crew, self._audit = plan, site, crew, audit
        self._record, self._folder = ledger.record, folder

    def _at_work(self, role):
        process = self._crew.processes.get(role)
        return process if process and process.pid in self._audit.started and process.poll() is None else None

    def _restart(self, role):
        process = self._await_start(role)
        process.terminate()
        self._await(f"the end of {role}", lambda: process.poll() is not None)
        self._await_start(role)

    def _await_start(self, role):
        return self._await(f"the start of {role}", partial(self._at_work, role))

    def _last(self, chance, leases=2):
        time.sleep(self._plan.lease * leases * chance.uniform(0.3, 1))

    def _await(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise Stalled(what)
            time.sleep(0.05)
        return value

    def _await_fresh_work(self):
        sent_by_now = self._audit.figures["tried"]
        self._await("the handling of a fresh message", lambda: self._audit.newest_handled > sent_by_now)
