"""`shunter once`: look after the keys that `once` has marked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, cast

import click

from shunter.cli.common import DURATION, Invocation, command, group
from shunter.cli.output import note, print_json, safe, say
from shunter.errors import UsageError
from shunter.text import counted

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker

once = group("once", "List, release and age out idempotency keys.", "shunter once list payout")

database_option = click.option(
    "--database", metavar="URL", help="The service's own database, if it is not the broker's."
)


@contextmanager
def _transaction(
    cli: Invocation, url: str | None, *, writing: bool, create: bool = False
) -> Iterator[object]:
    from shunter.brokers.registry import is_sql, open_broker
    from shunter.brokers.sql.transactions import plain_transaction

    url = url or cli.config.broker
    if not is_sql(url):
        raise UsageError(
            "The keys are in the service's own database. "
            "Name it with --database sqlite:///FILE or --database postgresql://HOST/NAME."
        )
    broker = cast("SqlBroker", open_broker(url, create))
    with closing(broker), plain_transaction(broker, create=create, writing=writing) as connection:
        yield connection


@command("shunter once init --database postgresql://localhost/claims", parent=once)
@database_option
def init(cli: Invocation, database: str | None) -> None:
    """Create the table of keys, if it is missing."""
    from shunter.idempotency import create_table

    with _transaction(cli, database, writing=True, create=True) as connection:
        create_table(connection)
    cli.report({"table": "shunter_once"}, "The table shunter_once is ready.")


@command("shunter once list payout", name="list", parent=once)
@click.argument("scope", required=False)
@database_option
def list_(cli: Invocation, scope: str | None, database: str | None) -> None:
    """List the marked keys of one scope, or of all."""
    from shunter.idempotency import marks

    mark = None
    with _transaction(cli, database, writing=False) as connection:
        for mark in marks(connection, scope):
            if cli.json:
                print_json(mark._asdict())
            else:
                say(f"{mark.marked_at:%Y-%m-%d %H:%M:%SZ}  {safe(mark.scope)}  {safe(mark.key)}")
    if mark is None and not cli.json:
        note("No keys are marked.")


@command("shunter once forget payout S-1042", parent=once)
@click.argument("scope")
@click.argument("key")
@database_option
def forget(cli: Invocation, scope: str, key: str, database: str | None) -> int:
    """Release one key, so that its work can run again."""
    from shunter import idempotency

    with _transaction(cli, database, writing=True) as connection:
        released = idempotency.forget(connection, scope, key)
    named = f'"{key}" in "{scope}"'
    text = f"Released {named}." if released else f'No key {named} is marked. See "shunter once list".'
    cli.report({"released": int(released)}, text)
    return 0 if released else 1


@command("shunter once prune payout --older-than 90d", parent=once)
@click.argument("scope", required=False)
@click.option("--older-than", type=DURATION, required=True, help="Longer than any duplicate can be late.")
@click.option("--dry-run", is_flag=True, help="Only count them.")
@database_option
def prune(cli: Invocation, scope: str | None, older_than: float, dry_run: bool, database: str | None) -> None:
    """Release the old keys of one scope, or of all."""
    from shunter import idempotency

    with _transaction(cli, database, writing=not dry_run) as connection:
        count = idempotency.prune(connection, older_than, scope, dry_run=dry_run)
    verb = "Would release" if dry_run else "Released"
    cli.report({"released": count, "dry_run": dry_run}, f"{verb} {counted(count, 'key')}.")
