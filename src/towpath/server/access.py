"""Identities, roles, and the permission that each route requires. This module needs none of the server's libraries."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.text import abbreviate, check_actor_name, check_group_names, check_name
lazy from towpath.app.run import Run
lazy from towpath.core.faults import StaleTrigger


class Role(StrEnum):
    ADMIN = "admin"


@dataclass(frozen=True, init=False)
class Identity:
    """A user of the host application, as returned by the `authenticate` hook of `create_server`.

    Args:
        name: The name that is recorded as actor and requester.
        groups: The groups whose user tasks the user may act on.
        roles: `["admin"]` allows every route. Without a role, the user may only see and act on their own user tasks.

    Raises:
        InvalidValue: A name is blank or invalid, or a role is unknown.
    """

    name: str
    groups: tuple[str, ...]
    roles: frozenset[Role]

    def __init__(self, name: str, groups: Iterable[str] = (), roles: Iterable[str] = ()) -> None:
        if not check_name(name, "the name of an Identity").strip():
            raise InvalidValue("the name of an Identity must not be blank")
        object.__setattr__(self, "name", str.__str__(name))
        object.__setattr__(self, "groups", check_group_names(groups))
        object.__setattr__(self, "roles", frozenset(map(_parse_role, [roles] if isinstance(roles, str) else roles)))


def _parse_role(name: str) -> Role:
    try:
        return Role(name)
    except ValueError:
        raise InvalidValue(f"unknown role {abbreviate(name)}; the roles are: {', '.join(Role)}") from None


class Permission(Enum):
    PUBLIC = auto()
    """The route needs no authentication."""
    OWN_USER_TASKS = auto()
    SET_VARIABLES = auto()
    """No route requires this alone. It lets an action's data overwrite any variable."""
    ADMINISTER = auto()


_DEFAULT_PERMISSIONS = frozenset({Permission.PUBLIC, Permission.OWN_USER_TASKS})
_PERMISSIONS_BY_ROLE = {Role.ADMIN: frozenset(Permission)}

# A route that is not listed requires ADMINISTER, so a new route is closed until it is added here.
_ROUTES_BY_PERMISSION = {
    Permission.PUBLIC: [
        "GET /healthz",
        "OPTIONS /healthz",
        "POST /api/v1/webhooks/{token}",
        "OPTIONS /api/v1/webhooks/{token}",
    ],
    Permission.OWN_USER_TASKS: [
        "GET /api/v1/inbox",
        "POST /api/v1/instances/{id}/act",
        "GET /inbox",
        "POST /inbox",
        "GET /static/{name}",
    ],
}
_PATTERNS_BY_PERMISSION = {
    permission: re.compile("|".join(re.sub(r"\\{\w+\\}", "[^/]+", re.escape(route)) for route in routes))
    for permission, routes in _ROUTES_BY_PERMISSION.items()
}


def get_required_permission(method: str, path: str) -> Permission:
    """Look up a route. `path` is percent-encoded and has no mount prefix, exactly as the router receives it."""
    route = f"{'GET' if method == 'HEAD' else method} {path}"
    for permission, pattern in _PATTERNS_BY_PERMISSION.items():
        if pattern.fullmatch(route):
            return permission
    return Permission.ADMINISTER


@dataclass(frozen=True)
class Caller:
    """The authenticated sender of a request."""

    actor: str | None
    """None for a holder of the access token."""
    groups: tuple[str, ...]
    roles: frozenset[Role]

    def has_permission(self, permission: Permission) -> bool:
        return permission in _DEFAULT_PERMISSIONS or any(
            permission in _PERMISSIONS_BY_ROLE[role] for role in self.roles
        )

    def can_request(self, method: str, path: str) -> bool:
        return self.has_permission(get_required_permission(method, path))

    def resolve_actor(self, actor: str | None, groups: Iterable[str] = ()) -> Caller:
        """Apply the `actor` and `groups` of a request. They are ignored unless the caller holds the access token."""
        if self.actor is not None or (actor is None and not groups):
            return self
        return Caller(check_actor_name(actor), check_group_names(groups), self.roles)


TOKEN_HOLDER = Caller(None, (), frozenset({Role.ADMIN}))


async def act_as_caller(caller: Caller, run: Run, ticket: str, action: str, data: Any, revision: str | None) -> None:
    """Complete a user task with the permissions of `caller`."""
    trusted = caller.has_permission(Permission.SET_VARIABLES)
    try:
        await run.act(ticket, action, data, caller.actor, caller.groups, revision=revision, trusted=trusted)
    except NotFound, StaleTrigger:
        if caller.can_request("GET", "/api/v1/instances"):
            raise
        # Both cases get the same error, so that the caller cannot find out which instance IDs exist.
        raise StaleTrigger("this task is no longer open, or does not exist") from None
