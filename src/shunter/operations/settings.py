"""Store a file's channels on their brokers by the rules of ownership, and put each change on record."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from shunter.brokers.port import Broker, Stats
from shunter.brokers.registry import Brokers
from shunter.config.model import Channel, Config
from shunter.config.ownership import RETRY, SHARED, Revision, differing, listed, revise
from shunter.deadletters import audit
from shunter.errors import BrokerError, ConfigError, Unsupported

log = logging.getLogger("shunter")

_RULES = "rules"  # The kind of record that holds the version of the rules last started on each channel.


def store_settings(
    brokers: Brokers, config: Config, reads: Collection[str], *, applying: bool, by: str | None = None
) -> list[Revision]:
    """Every refusal that can be foreseen comes before the first change, on whichever broker."""

    def plan(broker: Broker, channels: Sequence[Channel]) -> list[Revision]:
        return _plan(broker, channels, config, reads, applying)

    plans = {broker: plan(broker, its) for broker, its in brokers.by_broker(config.channels.values()).items()}
    for broker, revisions in plans.items():
        if unchanged := [each for each in revisions if not each.changes]:
            _create_missing(broker, unchanged)
    done = {each.after.name: each for revisions in plans.values() for each in revisions}
    for broker, revisions in plans.items():
        # Where another process has stored its change first, ours is made again on top of that.
        while beaten := _write(brokers, broker, revisions, by):
            revisions = plan(broker, beaten)
            done |= {each.after.name: each for each in revisions}
    for revision in done.values():
        brokers.forget(revision.after.name)
        brokers.remember(revision.declared, revision.after)
    return list(done.values())


def kept_text(revision: Revision, *, applying: bool) -> str:
    """Why a file's settings are not those in force, and how to make them so."""
    name, stored = revision.after.name, listed(revision.after, revision.kept)
    if applying:
        return (
            f'"{name}" keeps what is stored and this file does not state ({stored}). '
            f'If this file is its reader\'s, "shunter apply --reset {name}" removes that.'
        )
    why = "this rules file is older" if revision.older else "a worker does not make this change"
    return (
        f'"{name}" runs under its stored settings, version {revision.after.version} ({stored}), because {why} '
        f'({listed(revision.declared, revision.kept)}). To change them on purpose, run "shunter apply".'
    )


def record_rules(brokers: Brokers, versions: dict[str, str], running: dict[str, str]) -> None:
    """Put on record each channel whose router has another version than before: here, or else in any worker."""
    before = dict(running)
    if store := brokers.store:
        with suppress(BrokerError):  # Routers work without the store.
            latest = {name: value.decode() for name, value in store.records.read(_RULES).items()}
            for name, version in versions.items():
                if latest.get(name) != version:
                    store.records.write(_RULES, name, version.encode())
            before = {name: latest[name] for name in versions if name in latest} | running
    for name, old in before.items():
        if (new := versions.get(name, "none")) != old:
            _record(brokers, "rules", name, f"version {new}, in place of {old}", None)


def _plan(
    broker: Broker, channels: Sequence[Channel], config: Config, reads: Collection[str], applying: bool
) -> list[Revision]:
    for channel in channels:
        broker.check(channel)
    stored, revisions = broker.stored_settings(channels), []
    for channel in channels:
        before = stored.get(channel.name)
        revision = revise(
            channel,
            before,
            config,
            reads=channel.name in reads,
            applying=applying,
            fixed=broker.fixed_settings,
        )
        if before and revision.changes:
            if config.create:
                broker.check(revision.after)
                _refuse_stranding(broker, before, revision.after)
            else:
                revision = Revision(channel, before, before, differing(before, revision.after, SHARED))
        revisions.append(revision)
    return revisions


def _refuse_stranding(broker: Broker, before: Channel, after: Channel) -> None:
    if keys := differing(before, after, ("fifo", "queue", "dead_letters")):
        stats = broker.stats([before]).get(before.name, Stats())
        for key in keys:
            if stats.dead if key == "dead_letters" else stats.ready + stats.leased + stats.delayed:
                held = "dead letters in its queue" if key == "dead_letters" else "messages"
                raise ConfigError(
                    f'"{key}" cannot change while "{before.name}" holds {held}. Drain or move them first.'
                )


def _create_missing(broker: Broker, unchanged: list[Revision]) -> None:
    """It also notes whose file is in force. That can wait for the next start, as on a standby it must."""
    try:
        broker.declare([each.after for each in unchanged], update=True)
    except (BrokerError, Unsupported):
        if all(each.before is None or each.before.version == each.after.version for each in unchanged):
            raise
        as_stored = [replace(each.before or each.after, broker=each.after.broker) for each in unchanged]
        broker.declare(as_stored, update=True)


def _write(brokers: Brokers, broker: Broker, revisions: list[Revision], by: str | None) -> list[Channel]:
    """Store the changes, and return the declarations that another process has beaten."""
    if changed := [each.after for each in revisions if each.changes]:
        broker.declare(changed, update=True)
    written = [each for each in revisions if each.changes or each.before is None]
    stored = broker.stored_settings([each.after for each in written]) if written else {}
    beaten = []
    for each in written:
        now = stored.get(each.after.name, each.after)
        if now.version >= each.after.version and differing(now, each.after, (*SHARED, *RETRY)):
            beaten.append(each.declared)
        elif each.changes:
            _record(brokers, "settings", each.after.name, f"version {each.after.version}: {each.changes}", by)
    return beaten


def _record(brokers: Brokers, what: str, channel: str, text: str, by: str | None) -> None:
    log.info('the %s of "%s" are now %s', what, channel, text)
    try:
        audit.record(brokers, what, channel, text, by)
    except BrokerError as error:
        log.warning("that change is missing from the audit: %s", error)
