"""The faults that come from the service's own life: deploys, reloads, another app, bad messages and outages."""

import json
import re
import signal
import time
from contextlib import contextmanager
from functools import partial
from itertools import count, islice

from tests.faults import rules, traffic
from tests.faults.handlers import DEPENDENCY_DOWN, DEPENDENCY_HANGS
from tests.faults.plan import ROLES, WORKERS
from tests.faults.service import SEND_A_BURST
from tests.faults.striking import Fault, Stalled, Striker

_RELOADS = {
    "reload": None,
    "reload of a broken file": rules.drop_a_channel,
    "reload with a failing example": rules.contradict_the_example,
    "reload with another broker": rules.move_a_channel,
}
_MOST_CRASHES = 30
_numbers = count()


class Incidents(Striker):
    def deck(self, chance):
        both = ", ".join(WORKERS)
        return [
            Fault("rolling deploy", f"{both}, sender-1", self.deploy, once=True),
            Fault("poison message", both, self.poison, once=True),
            Fault("crash loop", both, self.crash_twice, once=True),
            Fault("second app starts", "neighbour", lambda chance: self._restart("neighbour")),
            Fault("dependency down", "dependency", self.fail_dependency),
            *(
                Fault(name, role := chance.choice(WORKERS), partial(self.reload, role, spoil))
                for name, spoil in _RELOADS.items()
            ),
        ]

    def deploy(self, chance):
        """One worker gets the next release, and its new types are sent while the other restarts on the old one."""
        first, second = chance.sample(WORKERS, 2)
        release = self._crew.files.versions[first].release + 1
        self._upgrade(first, release)
        steps = [partial(self._restart, second), partial(self._upgrade, "sender-1", release)]
        for step in chance.sample(steps, 2):
            step()
        self._await_fresh_work()
        self._last(chance)
        self._upgrade(second, release)
        for role in ROLES:  # The others get it at their next start.
            self._install(role, release)

    def _install(self, role, release):
        versions = self._crew.files.versions
        versions[role] = versions[role]._replace(release=release)

    def _upgrade(self, role, release):
        self._install(role, release)
        while self._audit.started[self._await_start(role).pid] != release:
            self._restart(role)

    def reload(self, role, spoil, chance):
        if not (process := self._at_work(role)):
            return False
        files = self._crew.files
        if not spoil:
            files.edit(role)
        files.write(role, spoil)
        verdict = self._ask_for_reload(role, process)
        if verdict and verdict.isupper() != bool(spoil):
            self._record("misjudged", f"{spoil.__name__ if spoil else 'a good file'}: {verdict}")
        return bool(verdict)

    def _ask_for_reload(self, role, process):
        """Return the words of the process's answer, which are in capitals for a refusal, or None if it ended."""
        answer = re.compile(f"{role} {process.pid} .*?(the rules were (not )?reloaded)", re.IGNORECASE)
        with open(self._folder / "log", errors="replace") as log:
            start = log.seek(0, 2)

            def search():
                log.seek(start)
                return answer.search(log.read())

            process.send_signal(signal.SIGHUP)
            self._await(f"the reload of {role}", lambda: search() or process.poll() is not None)
            return (found := search()) and found[1]

    def poison(self, chance):
        """A message kills each worker that runs it. The fault lasts until it is dead and the others are handled."""
        traits = self._burst()
        culprit = chance.choice(list(traits))
        self._have_sent(traits | {culprit: "poison"})
        id = traffic.in_a_burst(culprit, "poison").id
        # On a busy machine each restart takes long, so the bound is on the crashes.
        for _ in range(_MOST_CRASHES):
            crash_or_end = partial(self._has_died_or_crashed, id, list(map(self._await_start, WORKERS)))
            self._await(f"the death of {id}, or of a worker", crash_or_end)
            if id in self._audit.crashed:
                break
        else:
            raise Stalled(f"the death of {id}")
        others = {traffic.in_a_burst(*each).id for each in traits.items()}
        self._await(
            "the rest of the burst", lambda: not any(map(self._audit.outstanding.__contains__, others))
        )

    def _has_died_or_crashed(self, id, processes):
        return id in self._audit.crashed or any(each.poll() is not None for each in processes)

    def crash_twice(self, chance):
        """Both workers die twice with async calls hanging, which leaves many messages under suspicion."""
        with self._dependency(DEPENDENCY_HANGS):
            self._have_sent(self._burst())
            for _ in range(2):
                processes = list(map(self._await_start, WORKERS))
                time.sleep(2 * self._plan.lease)
                for process in processes:
                    process.kill()
                    process.wait()

    def _burst(self):
        """Return the traits of two seconds' worth of messages, by their numbers, up to what the workers run at once."""
        return dict.fromkeys(islice(_numbers, min(int(2 * self._plan.rate), 400)), "ordinary")

    def _have_sent(self, traits):
        draft, request = self._folder / "draft", self._folder / SEND_A_BURST
        draft.write_text(json.dumps(traits))
        draft.replace(request)
        self._await("the sending of a burst", lambda: not request.exists())

    def fail_dependency(self, chance):
        """It lasts far longer than the five attempts of a message would."""
        with self._dependency(DEPENDENCY_DOWN):
            time.sleep(chance.uniform(2, 4))

    @contextmanager
    def _dependency(self, state):
        (self._folder / state).touch()
        try:
            yield
        finally:
            (self._folder / state).unlink()
