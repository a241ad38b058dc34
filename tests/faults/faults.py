"""The faults of processes, clocks, networks and brokers."""

import signal
import sqlite3
import time
from contextlib import suppress
from functools import partial

import psycopg

from tests.faults import clocks, traffic
from tests.faults.plan import ROLES, SENDERS, SQL, WORKERS
from tests.faults.striking import Fault, Striker
from tests.support.databases import Database

_COMMITS = {"postgres": b"COMMIT", "sqs": b"DeleteMessage"}


class Faults(Striker):
    def deck(self, chance):
        deck = [
            *(Fault("kill a worker", role, partial(self.kill, role)) for role in WORKERS),
            Fault("kill a sender", role := chance.choice(SENDERS), partial(self.kill, role)),
            Fault("kill the redrive", "redrive", partial(self.kill, "redrive")),
            Fault("freeze", role := chance.choice(WORKERS), partial(self.freeze, role)),
            Fault("freeze", role := chance.choice(ROLES), partial(self.freeze, role)),
            Fault("clock jump", "clocks", self.jump),
        ]
        for part, broker in self._site.brokers.items():
            if broker.disk and broker.disk.mounted:
                deck.append(Fault("full disk", part, partial(self.fill, broker)))
            if broker.kind in SQL:
                deck.append(Fault("locked database", part, partial(self.lock, broker)))
            if broker.cluster and broker.kind == "postgres":
                deck += [Fault("failover", part, partial(self.fail_over, broker.cluster))] * 2
                deck.append(Fault("address on the standby", part, partial(self.mislead, broker.cluster)))
            if broker.cluster and broker.kind == "rabbitmq":
                for role in WORKERS:
                    strike = partial(self.lose_node, broker.cluster, role)
                    deck.append(Fault("loss of a node", f"{part}, {role}", strike))
            if broker.server:
                deck.append(Fault("broker restart", part, partial(self.restart, broker)))
                for name, strike in ("cut", self.cut), ("hang", self.hang), ("cut in a commit", self.ambush):
                    for role in (
                        chance.choice(WORKERS),
                        chance.choice(ROLES[2:] if part == "home" else ROLES[4:]),
                    ):
                        deck.append(Fault(name, f"{role} to {part}", partial(strike, broker, role)))
        return deck

    def kill(self, role, chance):
        if process := self._at_work(role):
            process.kill()
        return bool(process)

    def freeze(self, role, chance):
        if process := self._at_work(role):
            process.send_signal(signal.SIGSTOP)
            time.sleep(self._plan.lease * chance.uniform(2.2, 3.2))
            process.send_signal(signal.SIGCONT)
        return bool(process)

    def jump(self, chance):
        """One process's clock, or that of all where they share a SQLite file. Then the slower ones catch up."""
        one_machine = any(broker.kind == "sqlite" for broker in self._site.brokers.values())
        offsets = clocks.offsets(self._folder)
        before = offsets[0]
        after = before + chance.choice([-1, 1]) * self._plan.jump
        self._record("jumping", True)
        for index in range(len(ROLES)) if one_machine else [chance.randrange(len(ROLES))]:
            offsets[index] = after
        self._last(chance)
        for index in range(len(ROLES)):
            offsets[index] = max(before, after)
        self._record("jumping", False)

    def fill(self, broker, chance):
        # RabbitMQ calls a disk full, and raises its alarm, with 50 MB left.
        with broker.disk.full(spare=40_000_000 if broker.kind == "rabbitmq" else 0):
            self._last(chance, 4 if broker.kind == "rabbitmq" else 2)
        if broker.kind == "postgres":  # It shuts down if its log could not be written.
            broker.server.kill()
            broker.server.start()

    def lock(self, broker, chance):
        statement = "BEGIN IMMEDIATE" if broker.kind == "sqlite" else "LOCK TABLE shunter.shunter_deliveries"
        with suppress(psycopg.OperationalError, sqlite3.OperationalError), Database(broker.url) as database:
            connection = database.connect()
            if broker.kind == "postgres":
                connection.execute("SET lock_timeout = '5s'")
            connection.execute(statement)
            self._last(chance)
            return True
        return False

    def restart(self, broker, chance):
        broker.server.kill()
        self._last(chance, 0.5)
        broker.server.start()

    def fail_over(self, cluster, chance):
        cluster.lose_primary()
        self._last(chance)
        cluster.promote()
        cluster.rebuild_standby()

    def mislead(self, cluster, chance):
        """The address comes back to the primary, and the connections that were made meanwhile stay open."""
        cluster.point_at(cluster.standby)
        self._last(chance)
        cluster.address.lead_to(cluster.primary.url)

    def lose_node(self, cluster, role, chance):
        """The node stays away until work has gone on without it, and a worker has started without it."""
        node = chance.choice(cluster.nodes)
        node.kill()
        try:
            self._await_fresh_work()
            self._restart(role)
        finally:
            node.start()

    def cut(self, broker, role, chance):
        broker.proxies[role].refuse()
        self._last(chance, 1)
        broker.proxies[role].restore()

    def hang(self, broker, role, chance):
        proxy = broker.proxies[role]
        before = proxy.swallowed
        proxy.swallow(replies_only=chance.random() < 0.5)
        self._last(chance)
        proxy.restore()
        if chance.random() >= self._plan.silent_for_good:
            proxy.cut()
        return proxy.swallowed > before

    def ambush(self, broker, role, chance):
        """The server gets a commit, a send or an acknowledgement, and its answer is never heard."""
        proxy = broker.proxies[role]
        before, deadline = proxy.replies_cut, time.monotonic() + 2 * self._plan.lease
        marker = _COMMITS.get(broker.kind) if not role.startswith("sender") else None
        proxy.cut_reply_to(marker or traffic.IN_EVERY_BODY)
        while proxy.replies_cut == before and time.monotonic() < deadline:
            time.sleep(0.05)
        proxy.restore()
        return proxy.replies_cut > before
