"""The processes under test, and a supervisor that starts each again when it has ended."""

import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

from tests.faults.plan import ROLES, UNREACHABLE_AT_START
from tests.faults.rules import RulesFiles

_EXPECTED = (0, -signal.SIGKILL, UNREACHABLE_AT_START)


class Crew:
    def __init__(self, plan, site, folder):
        self.processes = {}
        self.accidents = []
        self.files = RulesFiles(plan, site, folder)
        self._site, self._folder = site, folder
        self._dismissed = set()
        self._incarnations = count()

    def keep_running(self, roles=ROLES):
        for role in roles:
            process = self.processes.get(role)
            if process and process.poll() is None:
                continue
            if process:
                process.stdin.close()
                if process.returncode not in _EXPECTED:
                    self.accidents.append(f"{role} ({process.pid}) exited with {process.returncode}")
                del self.processes[role]
            if role not in self._dismissed:
                self._start(role)

    def dismiss(self, *roles):
        for role in roles:
            self._dismissed.add(role)
            self.processes[role].terminate()

    def log_stacks(self):
        for process in self.processes.values():
            process.send_signal(signal.SIGUSR1)

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.communicate()

    def _start(self, role):
        self.files.write(role)
        own = {
            "ROUND": self._folder,
            "RELEASE": self.files.versions[role].release,
            "INCARNATION": next(self._incarnations),
        }
        with open(self._folder / "log", "a") as log:
            self.processes[role] = subprocess.Popen(
                [sys.executable, "-m", "tests.faults.child", role],
                cwd=Path(__file__).parents[2],
                env=self._site.environment(role) | {name: str(value) for name, value in own.items()},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
