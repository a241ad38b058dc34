"""Find the command, run it, and turn however it ends into an exit code."""

from __future__ import annotations

import io
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click
from click.shell_completion import CompletionItem

from shunter.cli import COMMANDS, overview
from shunter.cli.common import shared_options
from shunter.cli.output import note
from shunter.errors import ShunterError, UsageError, did_you_mean
from shunter.passwords import without_passwords


class _Terminated(KeyboardInterrupt):
    """SIGTERM, made to unwind as Ctrl-C does."""


class _Root(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = getattr(import_module(f"shunter.cli.{COMMANDS[cmd_name][0]}"), cmd_name)
            return command
        if not ctx.resilient_parsing:
            ctx.fail(
                f"There is no command {without_passwords(cmd_name)!r}.{did_you_mean(cmd_name, COMMANDS)}"
            )
        return None

    def get_help(self, ctx: click.Context) -> str:
        return overview()

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [
            CompletionItem(name, help=line)
            for name, (_, line) in COMMANDS.items()
            if name.startswith(incomplete)
        ]
        return names + super().shell_complete(ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        # Caught here, because click would make exit code 1 of an interrupt and of a closed pipe.
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt as interrupt:
            ctx.exit(128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT))
        except BrokenPipeError:
            _discard_output()
            ctx.exit(128 + signal.SIGPIPE)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(without_passwords(error.format_message()), error.ctx) from None
        except ShunterError as error:
            note(without_passwords(str(error)))
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except OSError as error:
            problem = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            note(without_passwords(f"{problem}."))
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
            ctx.exit(1)


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would complain a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    """An error from the user's own code may quote a message."""
    from traceback import format_exception

    note(without_passwords("".join(format_exception(error)).rstrip()))


def _terminate(*_: object) -> None:
    raise _Terminated


root = click.version_option(package_name="shunter", message="shunter %(version)s")(
    _Root("shunter", params=shared_options(), context_settings={"help_option_names": ["-h", "--help"]})
)


def execute(arguments: list[str]) -> Any:
    signal.signal(signal.SIGTERM, _terminate)
    sys.excepthook = _print_traceback
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return root.main(arguments, prog_name="shunter")
