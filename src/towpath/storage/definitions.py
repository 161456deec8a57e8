"""Deployed versions of definitions, the current version of each, and the live processes that pin versions."""

from collections.abc import Collection, Mapping
from sys import maxsize
from typing import NamedTuple

import msgspec

from towpath._util.limits import Limits
from towpath._util.result_struct import ResultStruct
from towpath._util.values import decode_json, encode_json
from towpath.formats.loading import read_draft
from towpath.formats.writing import definition_to_dict
from towpath.model.definition import WorkflowDefinition, WorkflowDefinitionDerivedData
from towpath.storage.database import Procedure, query

_NO_LIMITS = Limits(definition_bytes=maxsize, definition_nodes=maxsize, value_bytes=maxsize, nesting=400)
"""Every process must be able to read a definition that another process's limits allowed."""


class Deployment(ResultStruct, frozen=True, kw_only=True):
    """A deployed version of a definition."""

    id: str
    version: str
    """A prefix of the digest of the definition's content."""
    deployed_ms: int
    current: bool
    """Whether this is the version that other processes start."""
    created: bool = False
    """Whether the call of `deploy` that returned this stored the version for the first time."""


class CurrentVersion(NamedTuple):
    version: str
    is_explicit: bool
    """Whether it was activated explicitly, as opposed to being pinned by a live process."""
    has_custom_evaluator: bool


class VersionChange(NamedTuple):
    definition_id: str
    old_version: str
    new_version: str


class DefinitionRow(NamedTuple):
    document: bytes
    has_custom_evaluator: bool


def encode_definition(definition: WorkflowDefinition) -> bytes:
    """The derived data is stored too, so that a stricter validator in a later release strands no instance."""
    return encode_json([definition_to_dict(definition), definition.derived])


def decode_definition(document: bytes) -> WorkflowDefinition:
    draft, derived = decode_json(document)
    return WorkflowDefinition(
        **msgspec.structs.asdict(read_draft(draft, _NO_LIMITS)),
        derived=msgspec.convert(derived, WorkflowDefinitionDerivedData),
    )


def lock_deployments() -> Procedure[None]:
    """Serialize the transactions that change a current version or a pin."""
    yield query("lock_deployments")


def insert_definition(id: str, version: str, document: bytes, now_ms: int) -> Procedure[bool]:
    """Return False if the version already exists."""
    return bool((yield query("insert_definition", id=id, version=version, now_ms=now_ms, document=document)))


def require_custom_evaluator(id: str, version: str) -> Procedure[None]:
    yield query("require_custom_evaluator", id=id, version=version)


def set_current_version(id: str, version: str, is_explicit: bool) -> Procedure[None]:
    yield query("set_current_version", id=id, version=version, is_explicit=int(is_explicit))


def describe_current_version(id: str) -> Procedure[CurrentVersion | None]:
    for version, is_explicit, has_custom_evaluator in (yield query("describe_current_version", id=id)):
        return CurrentVersion(version, bool(is_explicit), bool(has_custom_evaluator))
    return None


def read_current_versions(ids: Collection[str]) -> Procedure[dict[str, str]]:
    return {row[0]: row[1] for row in (yield query("list_current_versions", [(id,) for id in ids]))}


def read_definition(id: str, version: str) -> Procedure[DefinitionRow | None]:
    for document, has_custom_evaluator in (yield query("get_definition", id=id, version=version)):
        return DefinitionRow(document, bool(has_custom_evaluator))
    return None


def read_deployment(id: str, version: str, created: bool) -> Procedure[tuple[Deployment, bool]]:
    """Return an existing version's deployment, and whether the version requires a custom evaluator."""
    [(deployed_ms, current, has_custom_evaluator)] = yield query("get_deployment", id=id, version=version)
    deployment = Deployment(id=id, version=version, deployed_ms=deployed_ms, current=bool(current), created=created)
    return deployment, bool(has_custom_evaluator)


def list_deployments() -> Procedure[list[Deployment]]:
    """Ordered by definition ID, and then oldest first."""
    return [
        Deployment(id=id, version=version, deployed_ms=deployed_ms, current=bool(current))
        for id, version, deployed_ms, current in (yield query("list_definitions"))
    ]


def upsert_process(id: str, expires_ms: int, capabilities: Collection[str], pins: Mapping[str, str]) -> Procedure[None]:
    yield query("upsert_process", id=id, expires_ms=expires_ms, capabilities=encode_json(sorted(capabilities)))
    if pins != {row[0]: row[1] for row in (yield query("list_pins_of_process", id=id))}:
        yield query("delete_pins", [(id,)])
        yield query("insert_pins", [(id, *pin) for pin in pins.items()])


def delete_processes(process_ids: Collection[str]) -> Procedure[None]:
    for name in ("delete_processes", "delete_pins"):
        yield query(name, [(id,) for id in process_ids])


def read_process_expiries() -> Procedure[dict[str, int]]:
    """Return the expiry time by process ID."""
    return {row[0]: row[1] for row in (yield query("list_processes"))}


def list_pinned_versions() -> Procedure[list[VersionChange]]:
    """Return the change to each pinned version, oldest first, unless its definition has an explicit version."""
    return [VersionChange(*row) for row in (yield query("list_pinned_versions"))]
