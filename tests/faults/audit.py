"""Holds the ledger, the dead letters and the handlers' table against the promises. No I/O."""

from collections import Counter, defaultdict
from itertools import chain, pairwise
from typing import NamedTuple

from tests.faults import traffic

LOST = "1, 2: lost"
CHANGED = "3: changed"
REPEATED = "4: took effect twice"
MISROUTED = "5: misrouted"
DISORDERED = "6: out of order"
SKIPPED = "7: skipped as a look-alike"
INNOCENT = "an innocent dead letter"
EARLY = "handled before its delay"
UNDONE = "arrived despite a rollback"
REFUSED = "a good send was refused"
MISJUDGED = "a reload was misjudged"
SLOW = "a slow recovery"
STUCK = "stuck"
DIED = "a process ended by itself"

_ROUNDING = 0.01  # Seconds by which a broker's clock may differ from the one in the ledger.


class Letter(NamedTuple):
    channel: str
    reason: str
    id: str
    fingerprint: int
    attempts: int
    cause: str

    @property
    def is_earned(self):
        """Whether the message itself is to blame. The handlers' calls tell that of a redriven rejection."""
        trait = traffic.trait_of(self.id)
        if self.reason == "expired":
            return trait in traffic.MAY_EXPIRE and not self.attempts
        return self.reason in (traffic.kind_of(self.id), {"poison": "crashed"}.get(trait, trait))


class Audit:
    """Each event of the ledger is a call of the method of its name."""

    def __init__(self, plan):
        self.plan = plan
        self.started = {}  # Each process's release, by process id.
        self.outstanding = set()  # Confirmed ids that a handler has yet to finish.
        self.newest_handled = 0  # How many sends had been tried with the latest that a handler has finished.
        self.crashed = set()
        self.looks = 0
        self.waiting = {}  # At the latest look.
        self.figures = Counter()
        self._tried = Counter()
        self._confirmed = Counter()
        self._prints = {}
        self._groups = defaultdict(dict)  # The ids of each FIFO group, in the order of sending.
        self._handled = Counter()  # By channel and id.
        self._began = {}  # The place in the ledger where a FIFO message was first begun.
        self._finished = {}
        self._redriven = set()
        self._rejected = set()  # Channels and ids.
        self._numbers = {}
        self._due = {}  # When each delayed message may be handled.
        self._delays_hold = True
        self._found = defaultdict(list)  # The breaches that a single event shows.
        self._dead = []
        self._place = 0

    def read(self, events):
        for name, *arguments in events:
            self._place += 1
            getattr(self, name)(*arguments)

    def up(self, pid, release):
        self.started[pid] = release

    def tried(self, messages, at):
        self.figures["tried"] += len(messages)
        for id, group, fingerprint in messages:
            self._tried[id] += 1
            self._prints[id] = fingerprint
            self._numbers[id] = self.figures["tried"]
            if traffic.trait_of(id) == "delayed" and self._delays_hold:
                self._due[id] = at + traffic.DELAY
            if traffic.DESTINATIONS.get(traffic.kind_of(id)) == ["ordered"]:
                self._groups[group][id] = None

    def confirmed(self, ids):
        self.figures["confirmed"] += len(ids)
        self._confirmed.update(ids)
        for id in ids:
            end = traffic.ends(self.plan, traffic.kind_of(id))[0]
            doomed = end in traffic.UNROUTABLE or traffic.trait_of(id) in (*traffic.MAY_EXPIRE, "poison")
            if not (doomed or self._handled[end, id]):
                self.outstanding.add(id)

    def refused(self, error):
        self._found[REFUSED].append(error)

    def misjudged(self, example):
        self._found[MISJUDGED].append(example)

    def jumping(self, apart):
        """SQLite's delays follow the machine's clock, so a jump may cut them short there."""
        if self.plan.brokers[0] == "sqlite":
            self._delays_hold = not apart
            self._due.clear()

    def began(self, id, redrives):
        self._began.setdefault(id, self._place)
        if redrives:
            self._redriven.add(id)

    def rejected(self, channel, id):
        self._rejected.add((channel, id))

    def handled(self, channel, id, fingerprint, redrives, at):
        self.outstanding.discard(id)
        self.newest_handled = max(self.newest_handled, self._numbers.get(id, 0))
        self.figures["handled"] += 1
        self._handled[channel, id] += 1
        self.figures["repeats"] += self._handled[channel, id] > self._tried[id]
        if channel == "ordered":
            self._finished.setdefault(id, self._place)
        if fingerprint != self._prints.get(id):
            self._found[CHANGED].append(f"{id} in {channel}")
        if redrives > ((channel, id) in self._rejected):
            self._found[INNOCENT].append(f"{id} was redriven {redrives} times on its way to {channel}")
        if (early := self._due.get(id, at) - at) > _ROUNDING:
            self._found[EARLY].append(f"{id} by {early:.3f} s")

    def condemned(self, ids):
        self.crashed.update(ids)

    def blocking(self, letters):
        for promise, example in self._judge_letters([Letter(*each) for each in letters]):
            self._found[promise].append(example)

    def redriven(self, count):
        self.figures["redriven"] += count

    def looked(self, waiting, dead):
        self.looks += 1
        self.waiting, self._dead = waiting, [Letter(*each) for each in dead]

    def breaches(self, effects, log):
        """Examples by promise. `effects` are the (channel, id) that transactions committed, in their order."""
        found = defaultdict(list, {promise: list(examples) for promise, examples in self._found.items()})
        checks = self._fates(effects), self._order(effects), self._judge_letters(self._dead)
        for promise, example in chain(*checks, self._warnings(log)):
            found[promise].append(example)
        if self.waiting:
            found[STUCK].append(f"still waiting: {self.waiting}")
        return dict(found)

    def _fates(self, effects):
        plan = self.plan
        ends = {kind: traffic.ends(plan, kind) for kind in (*traffic.DESTINATIONS, *traffic.UNROUTABLE)}
        ended = Counter({key: n for key, n in self._handled.items() if not plan.is_transactional(key[0])})
        ended.update(effects)
        ended.update((each.reason, each.id) for each in self._dead if each.reason in traffic.UNROUTABLE)
        # A message that died of another cause is not lost. Whether it deserved that is judged apart.
        died = Counter(each.id for each in self._dead if each.reason != traffic.kind_of(each.id))
        for id, confirmed in self._confirmed.items():
            for end in ends[traffic.kind_of(id)]:
                if (count := ended[end, id] + died[id]) < confirmed:
                    promise = STUCK if self.waiting else SKIPPED if count else LOST
                    yield promise, f"{id} was confirmed {confirmed} times, and ended {count} times as {end}"
        for (end, id), count in ended.items():
            its_ends = ends[traffic.kind_of(id)]
            exactly_once = plan.is_transactional(end) or (
                end in traffic.UNROUTABLE and plan.is_in_database(end)
            )
            if traffic.trait_of(id) == "undone":
                yield UNDONE, f"{id} ended as {end}"
            elif end not in its_ends:
                yield MISROUTED, f"{id} ended as {end}"
            elif count > self._tried[id] and exactly_once and not any(map(plan.is_far, its_ends)):
                yield REPEATED, f"{id} was sent {self._tried[id]} times, and ended {count} times as {end}"

    def _order(self, effects):
        """A frozen worker may repeat an old message at any time, so only first calls and commits are judged."""
        blocks = self.plan.is_transactional("ordered")
        committed = defaultdict(list)
        for place, (channel, id) in enumerate(effects):
            if channel == "ordered":
                committed[id].append(place)
        for ids in self._groups.values():
            # An unconfirmed send may arrive at any time, and a redrive comes late unless the group was blocked.
            judged = [
                id
                for id in ids
                if self._confirmed[id] == self._tried[id]
                and id in self._finished
                and (blocks or id not in self._redriven)
            ]
            for earlier, later in pairwise(judged):
                if self._began[later] < self._finished[earlier]:
                    yield DISORDERED, f"{later} began before {earlier} was finished"
                elif committed[later] and committed[later][0] < max(committed[earlier], default=0):
                    yield DISORDERED, f"{later} was committed before {earlier}"

    def _judge_letters(self, letters):
        for letter in letters:
            if letter.fingerprint != self._prints.get(letter.id):
                yield CHANGED, f"{letter.id}, dead in {letter.channel}"
            if not letter.is_earned:
                yield INNOCENT, f"{letter.id} is dead in {letter.channel} as {letter.reason}: {letter.cause}"

    def _warnings(self, log):
        for reason in {letter.reason for letter in self._dead} & set(traffic.UNROUTABLE):
            if f"({reason})" not in log:
                yield MISROUTED, f"no warning of {reason}"
