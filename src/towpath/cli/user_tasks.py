"""Commands for user tasks (STATE nodes)."""

from typing import Annotated

from cyclopts import Parameter

from towpath._util.errors import InvalidValue, NotFound
from towpath.app.inbox import InboxItem
from towpath.cli.apps import open_app
from towpath.cli.options import InstanceID, Options, PageOptions, read_value
from towpath.cli.output import format_time, print_page
from towpath.cli.report import format_status, print_status
from towpath.core.tokens import Token, WaitKind
from towpath.core.view import WorkflowInstance
from towpath.presentation.timeline import format_candidates

Groups = Annotated[tuple[str, ...], Parameter(help="A group of the user. May be repeated.")]

_MAX_LISTED_CHOICES = 5


async def list_user_tasks(
    *,
    assignee: Annotated[str | None, Parameter(alias="--actor")] = None,
    group: Groups = (),
    options: PageOptions = PageOptions(),
) -> None:
    """List the open user tasks, oldest first.

    Args:
        assignee: Only the tasks that this user may act on.
    """
    async with options.open_app() as app:
        page = await app.inbox(assignee, group, limit=options.limit, cursor=options.cursor)
    headings = ["INSTANCE", "DEFINITION", "NODE", "FOR", "ACTIONS", "SINCE"]
    print_page(page, options.json, headings, _format_inbox_row, "No open user tasks.")


async def complete_user_task(
    id: InstanceID,
    action: str,
    /,
    *,
    actor: str | None = None,
    group: Groups = (),
    data: str | None = None,
    node: str | None = None,
    ticket: str | None = None,
    revision: str | None = None,
    options: Options = Options(),
) -> None:
    """Take an action at a user task.

    Args:
        action: One of the actions that `inbox` and `show` list.
        actor: The acting user. Required if the task has an assignee or candidate groups.
        data: The value for the task's resultVariable, or else the history: a JSON value, or a JSON or YAML file.
        node: The node ID of the task, if several are open.
        ticket: The ID of one node instance. The action is rejected if that instance has completed.
        revision: From `inbox --json`. The action is rejected if the variables have changed since.
    """
    app = options.load_app()
    value = read_value(data, "--data", app)
    async with open_app(app):
        run = app.run(id)
        token = _select_user_task(await run.instance(), node, ticket)
        await run.act(token.ticket, action, value, actor, group, revision=revision)
        await print_status(run, options.json)


def _select_user_task(instance: WorkflowInstance, node: str | None, ticket: str | None) -> Token:
    tokens = [token for token in instance.waiting if token.wait and token.wait.kind is WaitKind.USER_TASK]
    if not tokens:
        raise NotFound(f"{format_status(instance)}, and has no open user task of its own; see `towpath inbox`")
    matches = [token for token in tokens if node in (None, token.position_node_id) and ticket in (None, token.ticket)]
    if not matches:
        raise NotFound(f"no such user task is open in {instance.id}; choose {_format_choices(tokens)}")
    if len(matches) > 1:
        raise InvalidValue(f"{len(matches)} user tasks are open in {instance.id}; choose {_format_choices(matches)}")
    return matches[0]


def _format_choices(tokens: list[Token]) -> str:
    has_unique_nodes = len({token.position_node_id for token in tokens}) == len(tokens)
    options = [
        f"--node {token.position_node_id}" if has_unique_nodes else f"--ticket {token.ticket}" for token in tokens
    ]
    suffix = ", or another that `towpath show` lists" if len(options) > _MAX_LISTED_CHOICES else ""
    return " or ".join(options[:_MAX_LISTED_CHOICES]) + suffix


def _format_inbox_row(item: InboxItem) -> list[str]:
    candidates, actions = format_candidates(item.assignee, item.candidate_groups), ", ".join(item.actions)
    return [item.instance_id, item.definition_id, item.node_id, candidates, actions, format_time(item.since_ms)]
