"""Routes a write to a variable scope around the token, to an overlay, to the context, or to several of them.

A concurrent iteration writes through to the variables around its multi-instance node, so those have the value that
was written last. It also keeps the value in its own overlay, and reads that back. The overlay of the multi-instance
body keeps the value from before the first result, so that no iteration reads the result of another.
"""

from typing import Any

from msgspec.structs import replace

from towpath.core.instance import Instance
from towpath.core.paths import (
    Target,
    WriteKind,
    expand_updates,
    extend_overlay,
    get_segments,
    is_within,
    paths_overlap,
    read_target,
    widen_write,
)
from towpath.core.tokens import Scope, Token
from towpath.expressions.jsonlogic import ABSENT, get_at_path


class StagedWrite:
    """The outcome of one dict of updates, computed without changing the instance, so that it can still be rejected."""

    def __init__(self, instance: Instance, token: Token | None, updates: dict[str, Any]) -> None:
        self._instance = instance
        self.scopes = [replace(scope) for scope in instance.iter_variable_scopes(token)] if token else []
        """Copies of the variable scopes around the token, innermost first."""
        self._token = token if token and token.locals else None
        self.locals_by_ticket: dict[str, dict[str, Any]] = {}
        """The new `Token.locals` of the writer, and of the owners and subscriptions of the scopes around it."""
        self._context_updates: dict[str, Any] = {}
        for name, value in updates.items():
            kind = name.kind if type(name) is Target else WriteKind.ASSIGNMENT
            if self._token:
                name, value = self._write_locals(self._token, name, value)
            self._write(name, value, kind)
        self.context_updates = expand_updates(instance.context, self._context_updates)

    def _write_locals(self, token: Token, name: str, value: Any) -> tuple[str, Any]:
        old_locals = self.locals_by_ticket.get(token.ticket, token.locals or {})
        if any(paths_overlap(name, path) for path in old_locals):
            name, value = widen_write(old_locals, name, value)
            self.locals_by_ticket[token.ticket] = {
                path: new
                for path, old in old_locals.items()
                if (new := get_at_path(value, path[len(name) + 1 :]) if is_within(path, name) else old) is not ABSENT
            }
        return name, value

    def _share_locals(self, tickets: tuple[str, ...], name: str, value: Any) -> None:
        """These tokens have copies of the writer's locals, and pass them on to the tokens that they create later."""
        for token in filter(None, map(self._instance.tokens.get, tickets if self._token else ())):
            self._write_locals(token, name, value)

    def _write(self, name: str, value: Any, kind: WriteKind) -> None:
        """Propagate the write outwards, and stop at the innermost scope that declares the variable."""
        for index, scope in enumerate(self.scopes):
            root = get_segments(name)[0]
            self._share_locals(scope.subscription_tickets, name, value)
            if root in scope.variables or (not scope.owner_ticket and root in scope.absent_paths):
                scope.variables = scope.variables | expand_updates(scope.variables, {name: value})
                return
            if self._token and (owner := self._instance.tokens.get(scope.owner_ticket or "")):
                self._share_locals((owner.ticket, *owner.boundary_tickets), name, value)
            if scope.overlay is not None and not scope.owner_ticket:
                name, value = widen_write(scope.overlay, name, value)
                self._write_in_iteration(scope, self.scopes[index + 1], name, value, kind)
        self._context_updates.pop(name, None)
        self._context_updates[name] = value

    def _write_in_iteration(self, iteration: Scope, body: Scope, name: str, value: Any, kind: WriteKind) -> None:
        overlay, body_overlay = iteration.overlay or {}, body.overlay or {}
        hidden_paths = (*body_overlay, *body.absent_paths)
        if kind is WriteKind.ACCUMULATION and not any(paths_overlap(name, path) for path in (*overlay, *hidden_paths)):
            return
        iteration.overlay = extend_overlay(overlay, name, value)
        if kind is not WriteKind.RESULT or any(is_within(name, path) for path in hidden_paths):
            return
        previous = read_target(self._instance.get_scope_variables(body.id), name)
        if previous is ABSENT:
            body.absent_paths += (str(name),)
        else:
            body.overlay = extend_overlay(body_overlay, name, previous)
