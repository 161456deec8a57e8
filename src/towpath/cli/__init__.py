"""The `towpath` command.

A command is a plain or async function that returns its exit status or None. Its module is imported only when the
command is used. It reports invalid input by raising `TowpathError`.
"""

import io
import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from pkgutil import resolve_name
lazy from importlib.metadata import version

import cyclopts

from towpath._util.errors import TowpathError
from towpath.cli.output import print_error
lazy from towpath.storage.message_ids import MessageIdConflict

owns_process = ContextVar("towpath_owns_process", default=False)
"""False if a program calls `main` with arguments, and continues after it returns."""

COMMANDS = {
    "demo": "runs:run_demo",
    "validate": "definitions:validate_file",
    "draw": "definitions:draw_diagram",
    "export": "definitions:export_file",
    "import": "definitions:import_file",
    "simulate": "runs:simulate_scenario",
    "run": "runs:run_definition",
    "deploy": "definitions:deploy_files",
    "worker": "worker:run_worker",
    "serve": "worker:run_server",
    "start": "instances:start_instance",
    "list": "instances:list_instances",
    "show": "instances:show_instance",
    "retry": "instances:retry_incidents",
    "label": "instances:set_labels",
    "cancel": "instances:cancel_instance",
    "send": "messages:send_message",
    "signal": "messages:send_signal",
    "messages": "messages:list_messages",
    "resume": "messages:resolve_wait",
    "inbox": "user_tasks:list_user_tasks",
    "act": "user_tasks:complete_user_task",
    "submit": "instances:submit_draft",
    "events": "outbox:list_events",
    "resend": "outbox:resend_events",
    "discard": "outbox:discard_events",
    "receivers": "outbox:list_receivers",
    "forget": "outbox:unregister_receiver",
    "secret": "outbox:print_secrets",
    "prune": "database:prune_instances",
    "erase": "database:erase_instance",
    "backup": "database:back_up_database",
    "schema": "definitions:print_schema",
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with owns_process.set(arguments is None):
            status = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TowpathError, OSError, cyclopts.CycloptsError) as error:
        print_error(f"towpath: {error}")
        return 3 if isinstance(error, MessageIdConflict) else 1
    except KeyboardInterrupt:
        return 130
    return status


def _dispatch(arguments: Sequence[str]) -> int:
    parser = cyclopts.App(
        name="towpath",
        help="Check, run and operate durable workflows.",
        help_format="plaintext",
        version=lambda: version("towpath"),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        default_parameter=cyclopts.Parameter(negative=(), show_default=False),
    )
    # Only the general help and the suggestion for an unknown command need to import every module.
    names = arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS
    for index, name in enumerate(names):
        parser.command(resolve_name(f"{__name__}.{COMMANDS[name]}"), name=name, sort_key=index)
    status = parser(arguments, print_error=False, exit_on_error=False)
    return status if isinstance(status, int) else 0
