"""Subscription keys, by which messages, signals and user task queries find waiting tokens. Their format is stored."""

from hashlib import blake2b

from towpath._util.values import encode_json
from towpath.core.instance import Instance
from towpath.core.tokens import Wait, WaitKind
from towpath.model.definition import WorkflowDefinition

SUBSCRIPTION_KINDS = frozenset({WaitKind.MESSAGE, WaitKind.SIGNAL, WaitKind.USER_TASK})
UNASSIGNED_KEY = "anyone"


def build_message_subscription_key(name: str, key: str | None) -> str:
    """Hash the correlation key, because it is user data: of any length, with any characters, and erasable."""
    return "message " + blake2b(encode_json((name, key)), digest_size=16).hexdigest()


def build_process_subscription_key(message_key: str, definition_id: str) -> str:
    """Restrict `message_key` to one definition. The SQL relies on `message_key` having 40 characters."""
    return f"{message_key} {definition_id}"


def list_message_subscription_keys(wait: Wait, instance: Instance, definition: WorkflowDefinition) -> list[str]:
    """Return the keys that `wait` matches. In Camunda's dialects, the instance's IDs replace a missing key."""
    if wait.key is not None or definition.message_correlation == "native":
        return [build_message_subscription_key(wait.name, wait.key)]
    keys = dict.fromkeys((None, instance.id, instance.business_key))
    return [build_message_subscription_key(wait.name, key) for key in keys]


def is_per_process(definition: WorkflowDefinition, wait: Wait | None = None) -> bool:
    """Return whether `wait` (by default a MESSAGE start) gets a message even if other definitions also get it."""
    return definition.message_correlation == "camunda8" and (wait is None or wait.key is not None)


def build_signal_subscription_key(name: str) -> str:
    return "signal " + name


def build_assignee_key(name: str) -> str:
    return "user " + name


def build_group_key(name: str) -> str:
    return "group " + name


def list_subscription_keys(wait: Wait, instance: Instance, definition: WorkflowDefinition) -> list[str]:
    if wait.kind is WaitKind.MESSAGE:
        keys = list_message_subscription_keys(wait, instance, definition)
        return [build_process_subscription_key(keys[0], definition.id)] if is_per_process(definition, wait) else keys
    if wait.kind is WaitKind.SIGNAL:
        return [build_signal_subscription_key(wait.name)]
    if wait.kind is WaitKind.USER_TASK:
        return [*map(build_assignee_key, filter(None, [wait.name])), *map(build_group_key, wait.candidate_groups)] or [
            UNASSIGNED_KEY
        ]
    return []
