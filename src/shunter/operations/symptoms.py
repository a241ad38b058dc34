"""What a survey shows to be wrong, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

from shunter.config.model import AlertTarget
from shunter.config.ownership import SHARED, differing, is_readers_file, listed
from shunter.durations import spoken
from shunter.operations.ledger import Ledger, Trouble, target_key
from shunter.operations.survey import Reader, Survey, least_time
from shunter.runtime.heartbeat import BEAT_SECONDS, SILENT_SECONDS, Reading
from shunter.runtime.warnings import one_line
from shunter.text import counted

# Workers take up a subscription at once, but tell of it only with their next beats.
_SUBSCRIPTION_LAG = 2 * BEAT_SECONDS


def age(seconds: float) -> str:
    return spoken(max(0, round(seconds)))


def stuck(channel: str, reading: Reading, limit: float) -> str | None:
    """What to say of a handler that has run for too long, if one has."""
    if reading.running_id is None or reading.running_seconds < limit:
        return None
    return (
        f'Message {one_line(reading.running_id)} of "{channel}" has been in its handler ({reading.name}) '
        f"for {age(reading.running_seconds)}"
    )


def why_braked(reading: Reading) -> str:
    if reading.outage is None:
        return "after a run of failures"
    return f"because a dependency is unavailable ({one_line(reading.outage)})"


def failing_targets(targets: tuple[AlertTarget, ...], ledger: Ledger) -> Iterator[Trouble]:
    for key, target in {target_key(each): each for each in targets}.items():
        if failure := ledger.failures.get(key):
            name = ", ".join(target.email) or "the webhook"
            place = f" ({target.where})" if target.where else ""
            yield Trouble(
                "alert-failing",
                None,
                f"Alerts do not reach {name}{place}: {failure.why}.",
                'Check the address under "alerts", and its server. They are sent again until they arrive.',
                key,
            )


class Symptoms:
    """`watching` is how long the caller is ready to look again. Then `unsure` says whether that may tell more."""

    def __init__(self, survey: Survey, watching: float | None = None) -> None:
        self.unsure = False
        self._survey = survey
        self._limits = survey.config.alerts
        self._watching = watching
        self.troubles = [*self._outages(), *self._channels(), *self._dead_letters(), *self._transactions()]

    def _has_lasted(self, seconds: float, limit: float) -> bool:
        self.unsure |= 0 < limit - seconds <= (self._watching or 0)
        return seconds >= limit

    def _outages(self) -> Iterator[Trouble]:
        for title, error in self._survey.outages.items():
            advice = "Check the server and its URL. Workers reconnect by themselves."
            yield Trouble("broker-down", None, f"{title} does not answer: {error}", advice, title)

    def _channels(self) -> Iterator[Trouble]:
        if self._survey.locked_in:
            yield self._writer_held()  # It is the cause of all else that stands still.
            return
        for name, stats in self._survey.stats.items():
            if name in self._survey.missing:
                yield Trouble(
                    "missing-queue",
                    name,
                    f'The broker has no queue for "{name}", so what is routed there dies as no-receiver.',
                    'Run "shunter apply" to create it, then redrive what has died.',
                )
            standstill = [*self._paused(name), *self._stuck(name)]
            yield from standstill or self._waiting(name)
            yield from self._rules_differ(name)
            yield from self._settings_differ(name)
            yield from self._quarantine(name)
            yield from islice(chain(self._keeps_failing(name), self._keeps_being_put_off(name)), 1)
            yield from self._stranded(name)
            if stats.blocked_groups:
                yield Trouble(
                    "blocked-group",
                    name,
                    f'Dead letters hold up {counted(stats.blocked_groups, "group")} of "{name}", '
                    f"with {counted(stats.blocked, 'message')} behind them.",
                    f'See them with "shunter dead list {name}". Redrive or discard them to let the groups go on.',
                )

    def _writer_held(self) -> Trouble:
        survey = self._survey
        held = ", ".join(f'{one_line(id)} of "{channel}"' for channel, id in survey.locked_in)
        return Trouble(
            "stuck-handler",
            survey.locked_in[0][0],
            f"One transaction has held SQLite's only writer for {age(survey.quiet_seconds)} or more, so nothing "
            f"moves. Workers hold these messages: {held}.",
            "Restart the worker if it is frozen or stuck. In a Transaction, do slow work before the first statement.",
        )

    def _paused(self, name: str) -> Iterator[Trouble]:
        survey = self._survey
        waiting = f"with {counted(survey.stats[name].ready, 'message')} waiting"
        if name in survey.paused:
            problem = f'"{name}" has been paused for {age(survey.now - survey.paused[name])}, {waiting}.'
            yield Trouble("paused", name, problem, f'When it may go on, run "shunter resume {name}".')
        elif braked := [reader.reading for reader in survey.readers[name] if reader.reading.braked]:
            stats = survey.stats[name]
            waiting = f"with {counted(stats.ready + stats.delayed, 'message')} waiting"
            yield Trouble(
                "paused",
                name,
                f'The brake has paused "{name}" {why_braked(braked[0])}, {waiting}.',
                "Mend what its handler depends on; the worker's log names the error. It resumes by itself.",
            )

    def _stuck(self, name: str) -> Iterator[Trouble]:
        readers = self._survey.readers[name]
        reader = max(readers, key=lambda each: each.reading.running_seconds, default=None)
        if reader and (problem := stuck(name, reader.reading, self._limits.stuck_after)):
            problem += f", in {reader}."
            if self._survey.channels[name].fifo:
                group = reader.reading.running_group
                problem += f' It holds up group "{one_line(group)}".' if group else " It holds up its group."
            advice = (
                'Restart that worker, and give the handler a timeout. If this is normal, raise "stuck_after".'
            )
            yield Trouble("stuck-handler", name, problem, advice)

    def _waiting(self, name: str) -> Iterator[Trouble]:
        survey, limits = self._survey, self._limits
        if not (seen := survey.sightings.get(name)) or not seen.ready:
            return
        known = survey.known_wait(name)
        wait = survey.now - seen.waiting_since if known is None else known
        facts = f"{counted(seen.ready, 'message')} waiting for {'at least' if known is None else 'up to'} {age(wait)}"
        able = [reader for reader in survey.readers[name] if not reader.reading.error]
        router = survey.routers.get(name)
        if not able:
            # Without heartbeats, a slow handler can look like none. So can one whose group is in backoff.
            in_backoff = survey.channels[name].fifo and survey.stats[name].delayed
            unseen = not router and (seen.polled or in_backoff or not survey.sees_workers)
            limit = limits.behind_after if unseen else limits.down_after
            if known is None and self._watching is not None and not seen.polled:
                limit = min(limit, self._watching)
            still = survey.now - seen.moved_at
            if still and self._has_lasted(min(wait, still), limit):
                yield self._unattended(name, facts)
                return
        elif router and wait >= max(limits.down_after, SILENT_SECONDS) and all(map(self._stands_still, able)):
            yield Trouble(
                "router-down",
                name,
                f'Router "{router.name}" runs in {able[0]} but routes nothing: "{name}" has {facts}.',
                "Look in that worker's log for a destination that it cannot reach, or restart it.",
            )
            return
        if wait >= limits.behind_after:
            advice = (
                'Raise the concurrency, or start more workers. If this wait is normal, raise "behind_after".'
            )
            yield Trouble("falling-behind", name, f'"{name}" is falling behind, with {facts}.', advice)

    def _stands_still(self, reader: Reader) -> bool:
        rest = reader.worker.at - reader.reading.progress_at
        return not reader.reading.paused and rest >= max(self._limits.down_after, SILENT_SECONDS)

    def _unattended(self, name: str, facts: str) -> Trouble:
        survey = self._survey
        lost = [Reader(each, each.channels[name]) for each in survey.silent if name in each.channels]
        if cut_off := survey.readers[name]:
            clue = f" Its worker, {cut_off[0]}, says: {cut_off[0].reading.error}"
        else:
            clue = f" Its worker, {lost[0]}, has fallen silent." if lost else ""
        if router := survey.routers.get(name):
            problem = f'Router "{router.name}" is not running: "{name}" has {facts}.{clue}'
            return Trouble("router-down", name, problem, 'Start it with "shunter run".')
        if not survey.sees_workers:
            clue += " Without a store to ask, its handler may just be slow."
        return Trouble(
            "unread-channel",
            name,
            f'Nobody reads "{name}", which has {facts}.{clue}',
            f'Start its handler with "shunter run MODULE:APP", or send them on with "shunter move {name} TO".',
        )

    def _rules_differ(self, name: str) -> Iterator[Trouble]:
        survey = self._survey
        if not (seen := survey.sightings.get(name)) or len(seen.versions) < 2:
            return
        router = survey.routers.get(name)
        if self._has_lasted(
            survey.now - seen.versions_since, _SUBSCRIPTION_LAG if router and router.dynamic else 0
        ):
            by_version = {reader.reading.version: reader for reader in survey.readers[name]}
            sides = [f"{each} runs {each.reading.name} ({version})" for version, each in by_version.items()]
            yield Trouble(
                "rules-differ",
                name,
                f'Workers read "{name}" with different rules or handlers: {"; ".join(sides[:5])}.',
                "Restart or reload those that are out of date. Until then, chance decides which gets a message.",
            )

    def _settings_differ(self, name: str) -> Iterator[Trouble]:
        declared, current = self._survey.config.channels.get(name), self._survey.channels[name]
        if declared is None:
            return
        stored = self._survey.brokers.last_stored(name)
        is_readers = stored is not None and is_readers_file(self._survey.config, declared, stored)
        if keys := differing(
            declared, current, (key for key in SHARED if is_readers or declared.states(key))
        ):
            yield Trouble(
                "settings-differ",
                name,
                f'"{name}" runs under its stored settings ({listed(current, keys)}), '
                f"and this rules file has others ({listed(declared, keys)}).",
                'If the file is right, run "shunter apply". If it is out of date, deploy the newer one.',
            )

    def _quarantine(self, name: str) -> Iterator[Trouble]:
        readers = self._survey.readers[name]
        if reader := max(
            (it for it in readers if it.reading.suspects), key=lambda it: it.reading.suspects, default=None
        ):
            yield Trouble(
                "quarantine",
                name,
                f'"{name}" has {counted(reader.reading.suspects, "message")} in quarantine, in {reader}: '
                "each has lost its lease twice or more, and one may be killing its worker.",
                "They are tried in ever smaller groups while the others go on. A culprit ends as a dead letter.",
            )

    def _stranded(self, name: str) -> Iterator[Trouble]:
        for place, count in self._survey.stranded.get(name, ()):
            yield Trouble(
                "stranded",
                name,
                f'"{name}" has {counted(count, "message")} on {place}, where this rules file does not look for it.',
                'Unless they belong to another app, change its "broker" back until they have been handled.',
                place,
            )

    def _keeps_being_put_off(self, name: str) -> Iterator[Trouble]:
        readings = [each.reading for each in self._survey.readers[name] if each.reading.put_off_id]
        found = [(each.put_off_seconds, each.put_off_id or "") for each in readings]
        lasted, id = max([*found, self._survey.put_off.get(name, (0.0, ""))])
        if id and lasted >= self._limits.stale_after:
            yield Trouble(
                "keeps-failing",
                name,
                f'Message {one_line(id)} of "{name}" has been put off again and again for {age(lasted)}, '
                "by Retry or an outage, and spends no attempts.",
                '"shunter trace" shows where. Mend the cause, or let the handler raise Reject in the end.',
            )

    def _keeps_failing(self, name: str) -> Iterator[Trouble]:
        if retried := self._survey.retried.get(name):
            lasted, id = least_time(self._survey.channels[name], retried.failures), one_line(retried.id)
            if lasted >= self._limits.stale_after:
                yield Trouble(
                    "keeps-failing",
                    name,
                    f'Message {id} of "{name}" has failed {counted(retried.failures, "time")} in {age(lasted)} '
                    "or more, and is still being tried.",
                    '"shunter trace" shows its errors. Mend the cause, or lower "max_attempts".',
                )

    def _dead_letters(self) -> Iterator[Trouble]:
        survey = self._survey
        for name, count in survey.dead().items():
            ages = [heap.oldest_seconds for heap in survey.heaps.get(name, ())]
            if (seen := survey.sightings.get(name)) and seen.dead_since is not None:
                ages.append(survey.now - seen.dead_since)
            if max(ages) >= self._limits.stale_after:
                yield Trouble(
                    "stale-dead-letters",
                    name,
                    f'"{name}" has {counted(count, "dead letter")}, and the oldest has lain for {age(max(ages))}.',
                    f'See them with "shunter dead list {name}", then redrive or discard them.',
                )

    def _transactions(self) -> Iterator[Trouble]:
        for seconds, pid in self._survey.transactions:
            if seconds >= self._limits.stuck_after:
                yield Trouble(
                    "old-transaction",
                    None,
                    f"A transaction of PostgreSQL's process {pid} has been open for {age(seconds)}. "
                    "It keeps vacuum from clearing away settled messages, so all channels slow down.",
                    f"Let its program commit, or end it with: SELECT pg_terminate_backend({pid})",
                    str(pid),
                )
