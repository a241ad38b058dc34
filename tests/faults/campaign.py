"""One round: start the service, strike it with faults, let it recover by itself, and audit what happened."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

from tests.faults.audit import DIED, LOST, SKIPPED, SLOW, STUCK, Audit
from tests.faults.clocks import Stopwatch
from tests.faults.crew import Crew
from tests.faults.faults import Faults
from tests.faults.incidents import Incidents
from tests.faults.ledger import Ledger
from tests.faults.plan import PATIENCE, SENDERS, SQL
from tests.faults.service import CALM, SEND_SLOWLY, SUBSCRIBED
from tests.faults.site import Site
from tests.faults.striking import Stalled

AT_ONCE = 3


class Result(NamedTuple):
    faults: Counter
    figures: Counter
    breaches: dict[str, list[str]]
    recovery: float = 0.0  # Seconds on the stopwatch.


def run(plan, folder):
    """The ledger and the logs stay in `folder`."""
    if _is_late(plan):
        return Result(Counter(), Counter(), {})
    folder.mkdir(parents=True)
    plan.write(folder)
    with ExitStack() as stack:
        site = stack.enter_context(Site(plan))
        stack.callback(site.keep_logs, folder)
        ledger = stack.enter_context(closing(Ledger(folder)))
        crew = stack.enter_context(closing(Crew(plan, site, folder)))
        return Round(plan, folder, site, ledger, crew).play()


def _is_late(plan):
    return plan.until is not None and time.time() > plan.until


class Round:
    def __init__(self, plan, folder, site, ledger, crew):
        self._plan, self._folder, self._site, self._ledger, self._crew = plan, folder, site, ledger, crew
        self._audit = Audit(plan)
        self._families = [each(plan, site, crew, self._audit, ledger, folder) for each in (Faults, Incidents)]
        self._struck = Counter()
        self._roles = ()
        self._stalls = []
        self._judged = 0
        self._stopwatch, self._recovery = None, 0.0
        self._progress_at = time.monotonic()

    def play(self):
        self._start("worker-1")  # It declares the channels.
        self._start("worker-2", "neighbour")
        (self._folder / SUBSCRIBED).touch()
        self._start(*SENDERS, "redrive")
        self._strike()
        self._recover()
        breaches = self._breaches()
        slow = [f"handlers were still at work after {self._recovery:.0f} s"] if self._is_slow else []
        for kind, examples in (STUCK, self._stalls), (DIED, self._crew.accidents), (SLOW, slow):
            if examples:
                breaches[kind] = examples + breaches.get(kind, [])
        return Result(self._struck, self._audit.figures, breaches, self._recovery)

    def _start(self, *roles):
        self._roles += roles
        self._await(f"the start of {roles}", self._all_up)

    def _strike(self):
        plan, figures, deck, running = self._plan, self._audit.figures, [], {}
        chance = random.Random(plan.seed)
        kinds = {fault.name for fault in self._deal(chance)}
        wanted = len(kinds) if plan.faults is None else plan.faults
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while True:
                for fault in [fault for fault, future in running.items() if future.done()]:
                    if running.pop(fault).result() is not False:
                        self._struck[fault.name] += 1
                if self._quiet_for > PATIENCE and not self._stalls:
                    self._stall("work between the faults")
                begun = self._struck.total() + len(running)
                enough = begun >= wanted and figures["confirmed"] >= plan.messages
                over = enough or self._stalls or _is_late(plan)
                if over and not running:
                    return
                # Faults keep step with the work, or on a busy machine they would strike only idle processes.
                due = begun < wanted and figures["handled"] >= 0.9 * plan.messages * begun / wanted
                down = any(fault.name == "broker restart" for fault in running)
                if due and not (down or over) and len(running) < AT_ONCE:
                    deck = self._playable(deck, running) or self._playable(self._deal(chance), running)
                    busy = {target for fault in running for target in fault.targets}
                    if fault := next((fault for fault in deck if not fault.targets & busy), None):
                        deck.remove(fault)
                        running[fault] = pool.submit(
                            self._inflict, fault, random.Random(f"{plan.seed} {begun}")
                        )
                self._pass(plan.gap)

    def _deal(self, chance):
        """Return every fault that the site can have and the plan allows, shuffled."""
        deck = [fault for family in self._families for fault in family.deck(chance)]
        chance.shuffle(deck)
        return [fault for fault in deck if fault.name in (self._plan.only or [fault.name])]

    def _playable(self, deck, running):
        played, each_once = {*self._struck, *(fault.name for fault in running)}, self._plan.faults is None
        return [fault for fault in deck if not (fault.name in played and (each_once or fault.once))]

    def _inflict(self, fault, chance):
        self._note(f"{fault.name}: {fault.target}")
        try:
            return fault.strike(chance)
        except Stalled as what:
            return self._stall(what)
        finally:
            self._note(f"healed {fault.name}: {fault.target}")

    def _recover(self):
        """Nothing is restarted to help. One worker has to finish alone, so the other cannot cover for it."""
        self._note("calm")
        self._stopwatch = Stopwatch()
        self._await("the restarts", self._all_up)
        self._dismiss(*SENDERS, "worker-2")
        (self._folder / CALM).touch()
        self._await("the backlog", lambda: self._is_slow or self._is_drained())
        if not self._is_slow:
            self._dismiss("worker-1", "neighbour")

    @property
    def _is_slow(self):
        return self._recovery > self._plan.recovery

    def _is_drained(self):
        if self._audit.waiting or self._audit.looks < self._judged + 2:
            return False
        self._judged = self._audit.looks
        if not self._breaches().keys() & {LOST, SKIPPED}:
            return True
        # Only SQL's counts are exact. Elsewhere a message that is missing may yet turn up.
        return self._judged > 6 and set(self._plan.brokers) <= set(SQL) and self._quiet_for > 2

    def _breaches(self):
        return self._audit.breaches(self._site.effects(), (self._folder / "log").read_text())

    def _dismiss(self, *roles):
        self._crew.dismiss(*roles)
        self._await(f"the end of {roles}", lambda: not self._crew.processes.keys() & set(roles))

    def _all_up(self):
        pids = {process.pid for process in self._crew.processes.values()}
        return len(pids) == len(self._roles) and pids <= self._audit.started.keys()

    def _await(self, what, condition):
        self._progress_at = time.monotonic()
        while not condition():
            if self._quiet_for > PATIENCE or len(self._crew.accidents) > 10:
                return self._stall(what)
            self._pass(0.1)
        return None

    def _stall(self, what):
        self._stalls.append(f"waited in vain for {what}")
        self._crew.log_stacks()
        time.sleep(1)

    @property
    def _quiet_for(self):
        return time.monotonic() - self._progress_at

    def _pass(self, seconds):
        time.sleep(seconds)
        figures = self._audit.figures
        before = figures["handled"]
        self._audit.read(self._ledger.news())
        if self._stopwatch:
            self._stopwatch.tick()
        if figures["handled"] > before:
            self._progress_at = time.monotonic()
            self._recovery = self._stopwatch.seconds if self._stopwatch else 0.0
        slowly = self._folder / SEND_SLOWLY
        if len(self._audit.outstanding) > 3 * self._plan.rate:
            slowly.touch()
        else:
            slowly.unlink(missing_ok=True)
        self._crew.keep_running(self._roles)

    def _note(self, text):
        with open(self._folder / "log", "a") as log:
            print(time.strftime("%F %T"), "---", text, file=log)
