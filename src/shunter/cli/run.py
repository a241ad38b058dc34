from __future__ import annotations

import logging
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import click
import msgspec

from shunter.cli.common import DURATION, Invocation, command
from shunter.cli.importing import imported
from shunter.cli.logs import log_to_stderr
from shunter.cli.output import print_json, say
from shunter.errors import BrokerError, ConfigError, UsageError
from shunter.text import counted

if TYPE_CHECKING:
    from shunter.app import App
    from shunter.brokers.port import Stats
    from shunter.cli.succession import EarlyReload
    from shunter.runtime.worker import Worker

log = logging.getLogger("shunter")


class Job(NamedTuple):
    """What to run, in a form that a new process can be given."""

    cli: Invocation
    target: str | None
    until_idle: bool
    only: tuple[str, ...]
    watch: bool
    grace: float
    folder: str = ""  # Where each process leaves what its successor, or the command, has to know.
    vitals: str | None = None  # The folder that the health endpoint reads.

    def work(self, app: App, early: EarlyReload, *, supervised: bool = False) -> None:
        from shunter.cli.succession import save_rules

        workers: list[Worker] = []

        def started(worker: Worker) -> None:
            workers.append(worker)
            self._attend(worker)
            if supervised:
                worker.on_reload.append(lambda: save_rules(self.file("rules"), app.config))
                save_rules(self.file("rules"), app.config)
            early.pass_on()

        app.run(
            until_idle=self.until_idle, only=self.only, watch=self.watch, grace=self.grace, on_start=started
        )
        with suppress(OSError):
            self.file("outages").write_bytes(msgspec.json.encode(workers[0].outages()))

    def file(self, kind: str) -> Path:
        return Path(self.folder, f"{_slot()}.{kind}")

    def _attend(self, worker: Worker) -> None:
        _announce(worker)
        if self.vitals:
            from shunter.operations.health import Pulse
            from shunter.runtime.heartbeat import BEAT_SECONDS

            worker.every(BEAT_SECONDS, Pulse(worker, self.vitals, _slot()).leave_vitals)


def _slot() -> str:
    return os.environ.get("SHUNTER_WORKER", "0")


@command("shunter run\nshunter run claims:app --workers 4\nshunter run --only schaden --until-idle")
@click.argument("target", metavar="[MODULE:APP]", required=False)
@click.option("--until-idle", is_flag=True, help="Exit once nothing is deliverable, leased or in backoff.")
@click.option("--only", multiple=True, metavar="NAME", help="Run just this router or channel. Repeatable.")
@click.option("--workers", type=click.IntRange(1), help="Run this many processes, and restart any that dies.")
@click.option("--watch", is_flag=True, help="Reload the rules when their file changes, as on SIGHUP.")
@click.option(
    "--grace", type=DURATION, default="25s", help="Time for running handlers at a stop. Default: 25s."
)
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), metavar="PORT", help="Serve /metrics and /health."
)
@click.option(
    "--metrics-host", default="127.0.0.1", metavar="HOST", help="Their address. Default: 127.0.0.1."
)
def run(
    cli: Invocation,
    target: str | None,
    until_idle: bool,
    only: tuple[str, ...],
    workers: int | None,
    watch: bool,
    grace: float,
    metrics_port: int | None,
    metrics_host: str,
) -> int:
    """Run the routers of the rules file and, with MODULE:APP, that app's handlers."""
    from shunter.cli.succession import EarlyReload

    early = EarlyReload()
    with load_app(cli, target) as app, ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="shunter-", ignore_cleanup_errors=True))
        job = Job(cli, target, until_idle, only, watch, grace, folder)
        log_to_stderr(as_json=cli.json)
        if metrics_port:
            from shunter.operations.health import endpoint

            serving = endpoint(app.brokers, metrics_host, metrics_port, workers or 1)
            job = job._replace(vitals=stack.enter_context(serving))
        _log_findings(app)
        before = _status(app) if until_idle else {}
        if workers is None:
            job.work(app, early)
        else:
            from shunter.cli.supervisor import supervise

            if code := supervise(_child, job, workers, until_idle=until_idle):
                return code
        if until_idle:
            _report(app, before, _outages(folder), as_json=cli.json)
            _send_alerts(app)
    return 0


def _child(job: Job) -> None:
    from shunter.cli.succession import EarlyReload, saved_rules
    from shunter.runtime.reloading import is_out_of_date

    early = EarlyReload()
    with saved_rules(job.file("rules")):
        app = load_app(job.cli, job.target)
    with app:
        log_to_stderr(as_json=job.cli.json)
        early.asked |= is_out_of_date(app.config)
        job.work(app, early, supervised=True)


def load_app(cli: Invocation, target: str | None) -> App:
    """The app that MODULE:APP names, or else one made from the rules file."""
    from shunter.app import App

    if target is not None:
        return _imported(target, cli)
    return App(cli.config) if cli.config_path is None else App(cli.config_path, broker=cli.broker)


def _imported(target: str, cli: Invocation) -> App:
    from shunter.app import App

    wrong_form = f'"{target}" is not MODULE:APP. For the variable app in claims.py, write claims:app.'
    module, name, app = imported(target, "app", wrong_form)
    if not isinstance(app, App):
        raise UsageError(
            f'"{name}" in module "{module}" is not a shunter.App. Write {module}:NAME-OF-THE-APP.'
        )
    if (cli.config_option and cli.config.path != app.config.path) or (
        cli.broker and cli.config.broker != app.config.broker
    ):
        raise ConfigError(
            f"{target} names its own rules file and broker, which --config and --broker contradict."
        )
    return app


def _log_findings(app: App) -> None:
    from shunter.routing.proof import check

    for finding in check(app.config):
        log.warning("%s: %s", finding.kind, finding.text)


def _announce(worker: Worker) -> None:
    readers = [f'"{name}" ({pump.stage.kind}: {pump.stage.name})' for name, pump in worker.pumps.items()]
    more = f" and {len(readers) - 10:,} more" if len(readers) > 10 else ""
    log.info("reading %s%s", ", ".join(readers[:10]), more)


def _send_alerts(app: App) -> None:
    """A short run ends before its first round of alerts, and may leave dead letters behind."""
    if app.config.alerts.tells_people:
        from shunter.operations.alerts import Alarm
        from shunter.operations.doctor import doctor_of

        Alarm(app.brokers).round(doctor_of(app.brokers).look(app.brokers))


def _status(app: App) -> dict[str, Stats]:
    try:
        handled = {handler.channel for handler in app.handlers}
        return {
            name: now for name, now in app.status().items() if app.brokers.watches(name) or name in handled
        }
    except BrokerError as error:
        log.warning("the channels cannot be counted: %s", error)
        return {}


def _outages(folder: str) -> dict[str, str]:
    left = (msgspec.json.decode(file.read_bytes() or b"{}") for file in Path(folder).glob("*.outages"))
    return {name: cause for each in left for name, cause in each.items()}


def _report(app: App, before: dict[str, Stats], outages: dict[str, str], *, as_json: bool) -> None:
    """What an idle run leaves behind, by channel."""
    after, paused = _status(app), app.paused()
    left = {
        "new_dead": {
            name: now.dead - (before[name].dead if name in before else 0) for name, now in after.items()
        },
        "delayed": {name: now.delayed for name, now in after.items()},
        "paused": {name: now.ready for name, now in after.items() if name in paused},
        "blocked": {name: now.blocked for name, now in after.items()},
    }
    left = {kind: {name: n for name, n in counts.items() if n > 0} for kind, counts in left.items()}
    waiting = {name: after[name].ready + after[name].delayed for name in outages if name in after}
    waiting = {name: count for name, count in waiting.items() if count}
    if as_json:
        print_json(left | {"unavailable": waiting} if waiting else left)
        return
    dead, delayed, held, blocked = (sum(counts.values()) for counts in left.values())
    say(
        f"Idle. {counted(dead, 'new dead letter')}; {delayed:,} delayed, {held:,} paused, {blocked:,} blocked."
    )
    for name, count in left["new_dead"].items():
        say(f"  {count:,} in {name}: shunter dead list {name}")
    for name, count in waiting.items():
        say(
            f"  {count:,} left in {name}, whose handler has a dependency that is unavailable: {outages[name]}"
        )
