"""Lists open user tasks."""

from collections.abc import Iterable
from typing import Any

from towpath._util.result_struct import ResultStruct
from towpath._util.text import check_group_names
from towpath._util.values import copy_value
from towpath.app.session import Session
from towpath.nodes.activities.user_task import compute_revision
from towpath.storage.listings import Page, list_user_tasks
from towpath.storage.rows import CachedInstance


class InboxItem(ResultStruct, frozen=True, kw_only=True):
    """An open user task. Pass its `ticket` and one of its `actions` to `run.act`."""

    instance_id: str
    definition_id: str
    node_id: str
    name: str | None
    ticket: str
    assignee: str | None
    candidate_groups: list[str]
    actions: list[str]
    since_ms: int
    requester: str | None
    context: dict[str, Any]
    revision: str
    """Identifies `context`. Pass it to `act`, which then rejects the action if the variables have changed."""


async def read_inbox(
    session: Session, assignee: str | None, groups: Iterable[str], limit: int, cursor: str | None
) -> Page[InboxItem]:
    page = await session.database.read(list_user_tasks(assignee, check_group_names(groups), limit, cursor))
    instances_by_id = await session.instance_store.read({row.instance_id for row in page.items})
    items = []
    for since_ms, _, instance_id, ticket in page.items:
        stored = instances_by_id.get(instance_id)
        if isinstance(stored, CachedInstance) and (token := stored.instance.tokens.get(ticket)) and token.wait:
            node, instance = stored.plan.nodes[token.position_node_id], stored.instance
            item = InboxItem(
                instance_id=instance_id,
                definition_id=instance.origin.definition_id,
                node_id=node.id,
                name=node.model.name,
                ticket=ticket,
                assignee=token.wait.name or None,
                candidate_groups=token.wait.candidate_groups,
                actions=[edge.action or "" for edge in node.edges],
                since_ms=since_ms,
                requester=instance.origin.requester,
                context=copy_value(instance.variables(token)),
                revision=compute_revision(instance.variables(token)),
            )
            items.append(item)
    return Page(items, page.next_cursor)
