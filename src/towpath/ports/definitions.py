"""Loads definition versions from the application's registry, and caches their plans."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from towpath._util.errors import NotFound
from towpath.compiler import compile_definition
from towpath.core.faults import Refused
from towpath.core.instance import Instance
from towpath.core.plan import ExecutionConfig, Plan
from towpath.engine.apply import ChildPlans
from towpath.formats.writing import compute_definition_version
from towpath.model.definition import WorkflowDefinition
from towpath.ports.protocols import WorkflowDefinitionRegistry

_MAX_CACHED_PLANS = 1024


class DefinitionReplaced(Refused):
    """The registry no longer has the version of the definition that the instance started with."""


class DefinitionResolver:
    def __init__(self, registry: WorkflowDefinitionRegistry) -> None:
        self._registry = registry
        self._load_version = getattr(registry, "load_version", None)
        self._current_by_id: dict[str, tuple[str, WorkflowDefinition]] = {}
        """Avoids computing the digest at every step."""

    async def load_definition(self, definition_id: str, version: str) -> tuple[str, WorkflowDefinition]:
        """Return `version` and its definition. An empty `version` selects the current one."""
        definition = await self._registry.load(definition_id)
        if definition is None:
            raise NotFound(f"the registry has no definition {definition_id!r}")
        current = self._current_by_id.get(definition_id)
        if current is None or current[1] is not definition:  # Equality would treat 1 and True as the same value.
            current = self._current_by_id[definition_id] = compute_definition_version(definition), definition
        if not version or version == current[0]:
            return current
        if self._load_version and (pinned := await self._load_version(definition_id, version)):
            return version, pinned
        raise DefinitionReplaced(
            f"the instance runs version {version!r} of definition {definition_id!r}, but the registry has replaced it "
            f"with {current[0]!r}; restore that version, or return it from the registry's load_version"
        )


class PlanCache:
    def __init__(self, registry: WorkflowDefinitionRegistry, execution_config: ExecutionConfig) -> None:
        self._resolver, self._execution_config = DefinitionResolver(registry), execution_config
        self._plans: dict[tuple[str, str], Plan] = {}

    async def load_plan(self, definition_id: str, version: str = "") -> tuple[str, Plan]:
        """Return `version` and its plan. An empty `version` selects the current one."""
        version, definition = await self._resolver.load_definition(definition_id, version)
        if (plan := self._plans.get((definition.id, version))) is None:
            if len(self._plans) >= _MAX_CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[definition.id, version] = compile_definition(definition, self._execution_config)
        return version, plan

    async def load_child_plans(self, definition_ids: Iterable[str]) -> ChildPlans:
        plans = {}
        for definition_id in definition_ids:
            with suppress(NotFound):
                plans[definition_id] = await self.load_plan(definition_id)
        return plans


def pin_version(instance: Instance, version: str, plan: Plan) -> None:
    """Pin an instance of release 0.1.0, which stored no version, to `version` if its tokens fit that plan."""
    if missing_ids := {token.position_node_id for token in instance.tokens.values()} - plan.nodes.keys():
        raise DefinitionReplaced(
            f"instance {instance.id!r} waits at node {min(missing_ids)!r}, which definition "
            f"{plan.definition.id!r} no longer has; restore the definition that it started with"
        )
    instance.origin = replace(instance.origin, definition_version=version)
