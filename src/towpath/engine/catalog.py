"""Deployed definitions, the plans compiled from them, and the current version of each.

Triggered starts and processes without a pin use the current version. An explicitly activated version stays current
until the next activation or the deploy of a new version. Otherwise the current version is the newest that a live
process has pinned, and it does not change while there is no pin.
"""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from towpath._util.errors import NotFound
from towpath._util.logs import log
from towpath.compiler import compile_definition
from towpath.core.plan import ExecutionConfig, Plan
from towpath.engine.starts import register_message_process, replace_starts
from towpath.formats.writing import compute_definition_version
from towpath.model.definition import ModelSchema, WorkflowDefinition
from towpath.storage import deferrals, definitions
from towpath.storage.database import Database, Procedure, write_with_retry
from towpath.storage.definitions import Deployment, VersionChange

_ABANDONED_CALL_MS = 600_000
_MAX_CACHED_PLANS = 1024


class Renewal(NamedTuple):
    version_changes: list[VersionChange]
    next_expiry_ms: int | None
    """The earliest time at which another process's record expires."""


class ProcessRecord:
    """The stored record of this process: the versions that it has pinned, and the capabilities that it offers."""

    def __init__(self, pins: Mapping[str, str], lease_ms: int, get_capabilities: Callable[[], Collection[str]]) -> None:
        self._id, self._lease_ms, self._get_capabilities = os.urandom(8).hex(), lease_ms, get_capabilities
        self.pins = dict(pins)
        """Replaced before a deploy's transaction, so that a concurrent renewal cannot store the previous pin."""
        self.is_stored = False

    def needs_renewal(self) -> bool:
        return bool(self.is_stored or self.pins or self._get_capabilities())

    def renew(self, now_ms: int, *, delete_expired: bool = True) -> Procedure[Renewal]:
        yield from definitions.lock_deployments()
        self.is_stored = True
        yield from definitions.upsert_process(self._id, now_ms + self._lease_ms, self._get_capabilities(), self.pins)
        expiries = yield from definitions.read_process_expiries()
        del expiries[self._id]
        if delete_expired:
            yield from definitions.delete_processes([id for id, expires_ms in expiries.items() if expires_ms <= now_ms])
        yield from deferrals.delete_abandoned_calls(now_ms - _ABANDONED_CALL_MS)
        changes = yield from _activate_pinned_versions(now_ms)
        return Renewal(changes, min((ms for ms in expiries.values() if ms > now_ms), default=None))

    def delete(self, now_ms: int) -> Procedure[list[VersionChange]]:
        yield from definitions.lock_deployments()
        expired_ids = [
            id for id, expires_ms in (yield from definitions.read_process_expiries()).items() if expires_ms <= now_ms
        ]
        yield from definitions.delete_processes([self._id, *expired_ids])
        return (yield from _activate_pinned_versions(now_ms))


def _activate_version(
    definition: WorkflowDefinition, version: str, now_ms: int, *, is_explicit: bool, is_new: bool
) -> Procedure[None]:
    yield from definitions.set_current_version(definition.id, version, is_explicit)
    yield from replace_starts(definition, now_ms, resume_timers=not is_new)


def _activate_pinned_versions(now_ms: int) -> Procedure[list[VersionChange]]:
    """The transaction must hold `lock_deployments`."""
    newest = {change.definition_id: change for change in (yield from definitions.list_pinned_versions())}
    changes = [change for change in newest.values() if change.old_version != change.new_version]
    for definition_id, _, version in changes:
        row = yield from definitions.read_definition(definition_id, version)
        assert row is not None
        definition = definitions.decode_definition(row.document)
        yield from _activate_version(definition, version, now_ms, is_explicit=False, is_new=False)
    return changes


def log_version_changes(changes: Iterable[VersionChange]) -> None:
    for definition_id, old_version, new_version in changes:
        log.warning(
            "the current version of %r changed from %s to %s, the newest that a live process has pinned; "
            "to keep a version current after its process exits, deploy it with activate=True",
            *(definition_id, old_version, new_version),
        )


class _DeployOutcome(msgspec.Struct):
    deployment: Deployment
    has_custom_evaluator: bool
    version_changes: list[VersionChange]
    explicit_version: str | None
    """The explicitly activated version that was current before the deploy."""


class Catalog:
    process: ProcessRecord
    """Set by the session before its first deploy."""

    def __init__(self, database: Database, execution_config: ExecutionConfig, pins: dict[str, str]) -> None:
        self._database = database
        self._execution_config = execution_config
        self._pins = pins
        """By definition ID, the version that this process deployed and therefore starts."""
        self._plans: OrderedDict[tuple[str, str], Plan] = OrderedDict()
        self._deploy_lock = asyncio.Lock()
        self._lookups: dict[str, asyncio.Task[dict[str, str]]] = {}

    async def deploy(self, definition: WorkflowDefinition, activate: bool, pin: bool) -> Deployment:
        version, now_ms = compute_definition_version(definition), self._database.now_ms()
        if isinstance(definition.input_schema, ModelSchema):
            self._execution_config.model_schemas[definition.id, version] = definition.input_schema
        definition = self._attach_model(definition, version)
        plan = compile_definition(definition, self._execution_config)
        document = definitions.encode_definition(definition)
        # Concurrent deploys would undo each other's pins on failure.
        async with self._deploy_lock:
            previous_pins = self.process.pins
            other_pins = {id: pinned for id, pinned in previous_pins.items() if id != definition.id}
            self.process.pins = other_pins | {definition.id: version} if pin else other_pins
            procedure = partial(self._store_version, definition, version, document, now_ms, activate, pin)
            try:
                outcome = await write_with_retry(self._database, procedure)
            except BaseException:
                self.process.pins = previous_pins
                raise
        if outcome.has_custom_evaluator and not self._execution_config.has_custom_evaluator:
            plan = compile_definition(definition, self._execution_config, needs_custom_evaluator=True)
        self._cache_plan(version, plan)
        log_version_changes(outcome.version_changes)
        if pin and not activate:
            _log_explicit_version(outcome.deployment, outcome.explicit_version)
        if pin:
            self._pins[definition.id] = version
        else:
            self._pins.pop(definition.id, None)
        return outcome.deployment

    async def list_deployments(self) -> list[Deployment]:
        return await self._database.read(definitions.list_deployments())

    async def _get_current_versions(self, definition_ids: Collection[str]) -> dict[str, str]:
        versions = {id: self._pins[id] for id in definition_ids if id in self._pins}
        if unpinned_ids := [id for id in definition_ids if id not in versions]:
            versions |= await self._database.read(definitions.read_current_versions(unpinned_ids))
        return versions

    async def load_current_plans(self, definition_ids: Collection[str]) -> dict[str, tuple[str, Plan]]:
        versions = await self._get_current_versions(definition_ids)
        return {id: (version, await self.load_plan(id, version)) for id, version in versions.items()}

    async def get_current_version(self, definition_id: str) -> str:
        if version := self._pins.get(definition_id):
            return version
        # Concurrent callers share one read, provided that it has not begun.
        if (lookup := self._lookups.get(definition_id)) is None:
            # Unlike `create_task`, the constructor ignores an eager task factory, which would begin the read here.
            lookup = self._lookups[definition_id] = asyncio.Task(self._read_current_version(definition_id))
        if version := (await asyncio.shield(lookup)).get(definition_id):
            return version
        raise NotFound(f"no definition {definition_id!r} is deployed")

    async def load_plan(self, definition_id: str, version: str) -> Plan:
        if plan := self._plans.get((definition_id, version)):
            self._plans.move_to_end((definition_id, version))
            # The application may have registered something since the plan was compiled.
            missing = plan.missing_capabilities
            if not missing or missing.isdisjoint(self._execution_config.list_capabilities()):
                return plan
        row = await self._database.read(definitions.read_definition(definition_id, version))
        if row is None:
            raise NotFound(f"definition {definition_id!r} has no version {version!r}")
        definition = self._attach_model(definitions.decode_definition(row.document), version)
        plan = compile_definition(definition, self._execution_config, needs_custom_evaluator=row.has_custom_evaluator)
        self._cache_plan(version, plan)
        return plan

    def _store_version(
        self, definition: WorkflowDefinition, version: str, document: bytes, now_ms: int, activate: bool, pin: bool
    ) -> Procedure[_DeployOutcome]:
        id = definition.id
        yield from definitions.lock_deployments()
        previous = yield from definitions.describe_current_version(id)
        created = yield from definitions.insert_definition(id, version, document, now_ms)
        if created:
            yield from register_message_process(definition)
        # An unpinned deploy, such as the command line's, does not know the workers' evaluator, so it inherits the flag.
        inherits_evaluator = created and not pin and previous and previous.has_custom_evaluator
        if self._execution_config.has_custom_evaluator or inherits_evaluator:
            yield from definitions.require_custom_evaluator(id, version)
        if created or activate:
            yield from _activate_version(definition, version, now_ms, is_explicit=activate or not pin, is_new=created)
        changes = (yield from self.process.renew(now_ms)).version_changes if self.process.needs_renewal() else []
        deployment, has_custom_evaluator = yield from definitions.read_deployment(id, version, created)
        explicit_version = previous.version if previous and previous.is_explicit else None
        return _DeployOutcome(deployment, has_custom_evaluator, changes, explicit_version)

    async def _read_current_version(self, definition_id: str) -> dict[str, str]:
        del self._lookups[definition_id]
        return await self._get_current_versions([definition_id])

    def _attach_model(self, definition: WorkflowDefinition, version: str) -> WorkflowDefinition:
        schema = self._execution_config.model_schemas.get((definition.id, version))
        return definition if schema is None else msgspec.structs.replace(definition, input_schema=schema)

    def _cache_plan(self, version: str, plan: Plan) -> None:
        self._plans[plan.definition.id, version] = plan
        if len(self._plans) > _MAX_CACHED_PLANS:
            self._plans.popitem(last=False)


def _log_explicit_version(deployment: Deployment, explicit_version: str | None) -> None:
    if explicit_version in (None, deployment.version):
        return
    versions = (deployment.id, explicit_version, deployment.version)
    if deployment.current:
        log.warning("the explicitly activated version of %r, %s, is replaced by the new version %s", *versions)
    else:
        log.warning(
            "triggers of %r start the explicitly activated version %s, and this process starts %s: "
            "to make that current, use `towpath deploy` or activate=True",
            *versions,
        )
