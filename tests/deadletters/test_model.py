"""Random histories of sending, failing, crashing, expiring and mending, against a plain model."""

import tempfile
from collections import defaultdict
from itertools import count

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shunter.brokers.registry import Brokers
from shunter.brokers.sql.sqlite import SqliteBroker
from shunter.config.load import from_keys
from shunter.deadletters import DeadLetters
from shunter.dispatch.retry import after_exception
from shunter.operations.settings import store_settings
from shunter.outcomes import ACK, Dead, Requeue
from shunter.parcels import new_parcels
from shunter.runtime.screen import screen

GROUPS = st.sampled_from(["a", "b"])


class Channel(RuleBasedStateMachine):
    def __init__(self, on_exhausted):
        super().__init__()
        self.blocks = on_exhausted == "block"
        self.now = 1000.0
        self.folder = tempfile.TemporaryDirectory()
        keys = {"fifo": True, "on_exhausted": on_exhausted, "max_attempts": 2, "lease": 10}
        config = from_keys(broker=f"sqlite:///{self.folder.name}/db", channels={"cuts": keys, "aside": None})
        self.brokers = Brokers(config, self.clock, lambda url, _: SqliteBroker(url, clock=self.clock))
        store_settings(self.brokers, self.brokers.config, (), applying=True)
        self.channel, self.broker = self.brokers.channel("cuts"), self.brokers.default
        self.consumer = self.broker.consume(self.channel, lambda: None)
        self.letters = DeadLetters(self.brokers, "cuts")
        self.numbers = count()
        self.lines = defaultdict(list)  # By group: the ids in the order that they must be handled in.
        self.dead = []
        self.aside = []
        self.deadlines = {}
        self.started = set()  # A ttl cannot end these.

    def clock(self):
        return self.now

    def teardown(self):
        try:
            self.drain()
        finally:
            self.consumer.close()
            self.brokers.close()
            self.folder.cleanup()

    def drain(self):
        """Whatever happened, a redrive and a healthy worker leave nothing behind."""
        self.time_passes()
        self.redrive(None, None, correct=False)
        for _ in range(next(self.numbers)):
            self.work(["ack", "ack"], 10)
            self.redrive(None, None, correct=False)
        assert not any(self.lines.values())
        self.all_are_accounted_for()

    def line_of(self, id):
        return self.lines[id[0]]

    def die(self, id):
        self.dead.append(id)
        if not self.blocks:
            self.line_of(id).remove(id)

    @rule(group=GROUPS, ttl=st.sampled_from([None, None, 5]))
    def send(self, group, ttl):
        id = f"{group}{next(self.numbers):03}"
        assert not self.broker.send(self.channel, new_parcels([{}], self.now, group=group, ttl=ttl, id=id))
        self.lines[group].append(id)
        self.deadlines[id] = ttl and self.now + ttl

    @rule(
        fates=st.lists(st.sampled_from(["ack", "fail", "fail", "reject", "crash"]), min_size=2, max_size=2),
        limit=st.integers(1, 2),
    )
    def work(self, fates, limit):
        batch, settlement, crashed = self.consumer.receive(limit), {}, False
        heads = {line[0] for line in self.lines.values() if line and line[0] not in self.dead}
        assert {each.id for each in batch} <= heads
        assert len(batch) == min(limit, len(heads))
        for delivery, fate in zip(screen(self.brokers, self.channel, batch, settlement), fates, strict=False):
            outcome = {"ack": ACK, "reject": Dead("rejected", "", "")}.get(fate)
            if fate == "fail":
                outcome = after_exception(self.channel, delivery, ValueError())
                outcome = Requeue(error="failed") if isinstance(outcome, Requeue) else outcome
            self.started.add(delivery.id)
            if outcome is None:
                crashed = True
            else:
                settlement.setdefault(outcome, []).append(delivery)
        assert self.consumer.settle(settlement) == []
        for outcome, deliveries in settlement.items():
            for delivery in deliveries:
                if outcome == ACK:
                    self.line_of(delivery.id).remove(delivery.id)
                elif isinstance(outcome, Dead):
                    self.die(delivery.id)
        if crashed:
            self.time_passes()

    @rule()
    def time_passes(self):
        self.now += 11
        alive = [id for line in self.lines.values() for id in line if id not in self.dead]
        expired = [id for id in alive if self.deadlines[id] and self.deadlines[id] <= self.now]
        self.broker.sweep()
        for id in expired:
            if id not in self.started:
                self.die(id)

    def choose(self, index):
        """One dead letter, or all of them."""
        ids = list(self.dead) if index is None else [self.dead[index % len(self.dead)]]
        self.dead = [id for id in self.dead if id not in ids]
        self.started -= set(ids)
        return ids

    @precondition(lambda self: self.dead)
    @rule(
        index=st.none() | st.integers(0, 5), to=st.sampled_from([None, None, "aside"]), correct=st.booleans()
    )
    def redrive(self, index, to, correct):
        first_time = {letter.id for letter in self.letters if not letter.redrives}
        ids = self.choose(index)
        mend = (lambda letter: {"mended": next(self.numbers)}) if correct else None
        balance = self.letters.where(id=ids).redrive(to, correct=mend)
        assert balance.selected == balance.redriven == len(ids)
        for id in ids:
            self.deadlines[id] = self.deadlines[id] and self.now + 5
        if to:
            self.aside += ids
            self.leave(ids)
        elif not self.blocks:
            replayed = [
                each.id for each in sorted(self.waiting("cuts"), key=lambda each: each.ref) if each.id in ids
            ]
            for group in "ab":
                fresh = [id for id in replayed if id in first_time and id[0] == group]
                assert fresh == sorted(fresh)
            for id in replayed:
                self.line_of(id).append(id)

    @precondition(lambda self: self.dead)
    @rule(index=st.integers(0, 5))
    def discard(self, index):
        ids = self.choose(index)
        assert self.letters.where(id=ids).discard() == 1
        self.leave(ids)

    def leave(self, ids):
        for id in ids if self.blocks else ():
            self.line_of(id).remove(id)

    def waiting(self, name):
        return list(self.broker.browse(self.brokers.channel(name), ready_only=False))

    @invariant()
    def all_are_accounted_for(self):
        alive = [id for line in self.lines.values() for id in line if id not in self.dead]
        assert sorted(each.id for each in self.waiting("cuts")) == sorted(alive)
        aside = [*self.waiting("aside"), *DeadLetters(self.brokers, "aside")]  # They expire there too.
        assert sorted(each.id for each in aside) == sorted(self.aside)
        assert sorted(letter.id for letter in self.letters) == sorted(self.dead)
        with self.broker.database.read() as session:
            stored = session.value("SELECT count(*) FROM shunter_messages")
        assert stored == len(alive) + len(self.dead) + len(self.aside)


@pytest.mark.parametrize("on_exhausted", ["block", "dead"])
def test_every_message_is_accounted_for_and_every_group_keeps_its_order(on_exhausted):
    quick = settings(max_examples=10, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(seed(4711)(lambda: Channel(on_exhausted)), settings=quick)
