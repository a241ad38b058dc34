"""The program under test: its workers, its senders, its operator's redrive, and a second app."""

import json
import logging
import os
import random
import signal
import sqlite3
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing
from itertools import islice

from shunter import App
from shunter.errors import BrokerError, Refused, SendError, Unsupported
from tests.faults import bugs, handlers, rules, traffic
from tests.faults.ledger import Ledger
from tests.faults.plan import UNREACHABLE_AT_START, Plan

# The harness steers the processes with files of these names in the round's folder.
SUBSCRIBED, SEND_SLOWLY, SEND_A_BURST, CALM = "subscribed", "send slowly", "send a burst", "calm"


class Service:
    def __init__(self, folder, role):
        self.folder, self.role = folder, role
        self.plan = Plan.read(folder)
        self.release = int(os.environ["RELEASE"])
        self.record = Ledger(folder).record
        self.app = App(folder / f"{role}.yaml")
        if self.plan.site == "sqs":
            from shunter.brokers.sqs import SqsBroker, dead

            # Or a kill would hide dead letters for two minutes, and a dead version would count as alive for six.
            dead.HOLD = SqsBroker.notice_interval = 5 * self.plan.lease
        if self.plan.bug:
            getattr(bugs, self.plan.bug)(self.app)

    def worker(self):
        handlers.register(self.app, self.plan, self.release)
        self._run(rules.SUBSCRIBERS["worker"])

    def neighbour(self):
        handlers.register_other(self.app, self.plan)
        self._run(rules.SUBSCRIBERS["neighbour"], prepare=self.app.apply)

    def _run(self, subscriber, prepare=lambda: None):
        started = []

        def announce(worker):
            # Subscribing again at each start would hide a subscription that was lost.
            if self.plan.has_store and not (self.folder / SUBSCRIBED).exists():
                self.app.subscribe("events", subscriber)
            started.append(worker)
            self._announce()

        try:
            prepare()
            self.app.run(on_start=announce)
        except BrokerError as error:
            if started:
                raise
            logging.warning("no start: %r", error)
            sys.exit(UNREACHABLE_AT_START)

    def _announce(self):
        self.record("up", os.getpid(), self.release)

    def sender(self):
        """After SIGTERM it goes on until a last batch is confirmed, which shows that it has recovered."""
        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        self._announce()
        name = f"{self.role[-1]}-{os.environ['INCARNATION']}"
        chance = random.Random(f"{self.plan.seed} {name}")
        supply = traffic.messages(self.plan, name, self.release, chance)
        rate, request = self.plan.rate / 2, self.folder / SEND_A_BURST
        while True:
            last, began = stopping.is_set(), time.monotonic()
            size = chance.choice([1, 1, 5, int(rate / 3) + 1])
            if (self.folder / SEND_SLOWLY).exists():
                size = 1
                time.sleep(0.3)
            batch = list(islice(supply, 20 if last else size))
            confirmed = self._send_all(batch)
            if last and confirmed:
                return
            if self.role == "sender-1" and request.exists() and self._send_burst(request):
                request.unlink()
            time.sleep(max(0 if confirmed else 0.2, began + len(batch) / rate - time.monotonic()))

    def _send_burst(self, request):
        traits = json.loads(request.read_text())
        return self._send_all(traffic.in_a_burst(int(number), trait) for number, trait in traits.items())

    def _send_all(self, messages):
        batches = defaultdict(list)
        for message in messages:
            batches[traffic.way_in(message)].append(message)
        return all([self._send(*way, batch) for way, batch in batches.items()])  # noqa: C419  Try them all.

    def _send(self, channel, trait, batch):
        tried = [(each.id, each.group, traffic.fingerprint(each)) for each in batch]
        self.record("tried", tried, time.monotonic())
        options = traffic.TIMED.get(trait, {})
        try:
            if trait in traffic.WITHIN:
                ids = self._send_within(channel, batch, commit=trait == "committed")
            elif len(batch) > 1:
                ids = self.app.send_many(channel, batch, **options)
            else:
                ids = [self.app.send(channel, batch[0], **options)]
        except SendError as error:
            logging.warning("not sent: %r", error)
            if isinstance(error, Refused):
                self.record("refused", repr(error))
            ids = error.confirmed
        self.record("confirmed", ids)
        return len(ids) == len(batch) or trait == "undone"

    def _send_within(self, channel, batch, commit):
        """The sender's own connection passes no proxy, since nothing would end its wait for a silent one."""
        url = os.environ["DATABASE"]
        if self.plan.brokers[0] == "sqlite":
            driver, arguments = sqlite3, (url.removeprefix("sqlite:///"), 60)
        else:
            import psycopg

            driver, arguments = psycopg, (url,)
        try:
            with closing(driver.connect(*arguments)) as connection:
                ids = self.app.send_many(channel, batch, connection=connection)
                if not commit:
                    connection.rollback()
                    return []
                connection.commit()
                return ids
        except (driver.Error, Unsupported) as error:
            # Only while the address leads to a standby may the connection count as another database's.
            if isinstance(error, Unsupported) and not self.plan.is_cluster:
                raise
            logging.warning("not committed: %r", error)
            return []

    def redrive(self):
        """Once the round is calm, it also reports what is left in the brokers."""
        self._announce()
        while True:
            calm = (self.folder / CALM).exists()
            try:
                status = self.app.status()
                for channel, stats in status.items():
                    if stats.dead and (calm or channel != "inbox"):
                        self._mend(channel, stats, calm)
                if calm:
                    self._look(status)
            except BrokerError as error:
                logging.warning("no redrive: %r", error)
            time.sleep(1 if self.plan.site == "sqs" else self.plan.lease / 3)

    def _mend(self, channel, stats, calm):
        """Redrive what handlers rejected. All else stays dead for the audit, unless it blocks a group."""
        letters = self.app.dead_letters(channel)
        if channel == "async":
            self.record("condemned", [letter.id for letter in letters.where(reason="crashed")])
        if calm and stats.blocked_groups:
            self.record("blocking", _described(channel, letters))
        else:
            letters = letters.where(reason="rejected")
        # A slow redrive is at work for longer, and so more faults find it there.
        self.record("redriven", letters.redrive(rate=None if calm else 100).redriven)

    def _look(self, status):
        waiting = {name: count for name, it in status.items() if (count := it.ready + it.leased + it.delayed)}
        dead = [
            letter
            for channel in (() if waiting else status)
            for letter in _described(channel, self.app.dead_letters(channel))
        ]
        mendable = {f"dead in {channel}": 1 for channel, reason, *_ in dead if reason == "rejected"}
        self.record("looked", waiting | mendable, dead)


def _described(channel, letters):
    return [
        (channel, letter.reason, letter.id, traffic.fingerprint(letter), letter.attempts, letter.cause)
        for letter in letters
    ]
