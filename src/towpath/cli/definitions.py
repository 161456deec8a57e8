"""Commands for definitions. Editors and Git hooks run `validate` often, so what it does not need is imported lazily."""

from collections.abc import Sequence
from json import dumps
from pathlib import Path
from typing import Annotated, Any
lazy from urllib.parse import quote

from cyclopts import Parameter

from towpath._util.errors import InvalidValue, TowpathError
from towpath._util.limits import Limits
from towpath._util.text import sanitize_text
from towpath.cli.options import AppName, Json, Options, get_validation_options
from towpath.cli.output import print_error, print_result, print_table, write_document, write_json
from towpath.formats.documents import split_bpmn_path
from towpath.formats.loading import (
    DEFAULT_TARGET_NAMESPACE,
    ValidationResults,
    draw,
    export_to_bpmn,
    load_definition,
    read_drafts,
    validate_all,
    validate_drafts,
)
from towpath.model.definition import WorkflowDefinition, WorkflowDefinitionDraft
from towpath.model.diagnostics import InvalidDefinition
from towpath.validation.handlers import check_handlers
lazy from towpath.app.app import App
lazy from towpath.cli.apps import load_app, open_app
lazy from towpath.formats.bpmn.importer import import_bpmn
lazy from towpath.formats.schema import definition_schema
lazy from towpath.formats.writing import definition_to_json
lazy from towpath.presentation.operations import check_deployable, draw_run


def validate_file(file: str, /, *, app: AppName = None, json: Json = False) -> int:
    """Validate a definition, and list all its errors and warnings.

    Args:
        file: A JSON, YAML or BPMN file.
    """
    results = validate_all(file, **get_validation_options(app))
    if app is not None and results.definitions:
        errors, warnings = check_handlers(results.definitions, load_app(app).settings.tasks)
        definitions = [] if errors else results.definitions
        results = ValidationResults(errors=errors, warnings=results.warnings + warnings, definitions=definitions)
    back_edge_ids: dict[str, str] = {}
    for definition in results.definitions:
        back_edge_ids |= definition.derived.loop_back_edge_ids_by_split_node_id
    derived = None if results.errors else {"loopBackEdgeIDsBySplitNodeID": back_edge_ids}
    lines = _format_diagnostics(file, results) + [f"{file}: {item.id} is valid" for item in results.definitions]
    print_result(json, _diagnostics_to_json(results) | {"derived": derived}, *lines)
    return 1 if results.errors else 0


def print_schema(*, json: Json = False) -> None:
    """Print the JSON Schema of a definition, for editors."""
    if json:
        write_json(definition_schema())
    else:
        print(dumps(definition_schema(), indent=2))


async def draw_diagram(file: str | None = None, /, *, instance: str | None = None, options: Options = Options()) -> int:
    """Print an SVG diagram of a definition, or of an instance.

    Args:
        file: A JSON, YAML or BPMN file. If it is invalid, its errors are marked and the exit status is 1.
        instance: The ID of an instance, to draw with its path, tokens and incidents.
    """
    if file is not None and instance is None:
        return _draw_file(file, options.app, options.json)
    if instance is None or file is not None:
        raise InvalidValue("name either a file or an --instance")
    async with options.open_app() as app:
        _print_document("svg", await draw_run(app.run(instance)), options.json)
    return 0


def _draw_file(file: str, app: str | None, json: bool) -> int:
    options = get_validation_options(app)
    draft = _read_draft(file, options["limits"])
    errors = validate_all(draft, **options).errors
    _print_document("svg", draw(draft, errors=errors), json)
    for error in errors:
        print_error(f"{file}: error {error.code}: {error.message}")
    return 1 if errors else 0


def _print_document(key: str, text: str, json: bool) -> None:
    if json:
        write_json({key: text})
    else:
        write_document(text)


def export_file(
    file: str,
    /,
    *,
    executable: bool = False,
    target_namespace: str | None = None,
    no_layout: bool = False,
    app: AppName = None,
    json: Json = False,
) -> None:
    """Print a definition as a BPMN 2.0 file, for a modeller.

    Args:
        file: A JSON, YAML or BPMN file.
        executable: Mark the process as executable.
        target_namespace: A URI for the file's targetNamespace.
        no_layout: Omit the diagram.
    """
    options = get_validation_options(app)
    definition = load_definition(_read_draft(file, options["limits"]), **options)
    if target_namespace is None:  # As a parameter default, the constant would defeat the lazy import.
        target_namespace = DEFAULT_TARGET_NAMESPACE
    xml = export_to_bpmn(definition, is_executable=executable, target_namespace=target_namespace, layout=not no_layout)
    _print_document("bpmn", xml, json)


def import_file(file: str, /, *, out: str = ".", force: bool = False, app: AppName = None, json: Json = False) -> int:
    """Write a JSON definition for each process in a BPMN file, or list the errors that prevent it.

    Args:
        file: A BPMN 2.0 file. FILE#ID takes only that process.
        out: The output directory.
        force: Overwrite files that have different content.
    """
    options = get_validation_options(app)
    try:
        results = validate_drafts(import_bpmn(file, limits=options["limits"]), **options)
    except InvalidDefinition as error:
        results = ValidationResults(errors=error.errors)
    if not json:
        for line in _format_diagnostics(file, results):
            print_error(line)
    contents = {Path(out, _build_file_name(item.id)): definition_to_json(item).encode() for item in results.definitions}
    _write_files(contents, force)
    paths = list(map(str, contents))
    print_result(json, _diagnostics_to_json(results) | {"files": paths}, *paths)
    return 1 if results.errors else 0


def _build_file_name(definition_id: str) -> str:
    """Percent-encode `definition_id`, so that it cannot name another directory, a hidden file or an option."""
    name = "".join(char if char.isalnum() else quote(char, safe="") for char in definition_id)
    return (f"%{ord(name[0]):02X}{name[1:]}" if name[0] in ".-" else name) + ".json"


def _write_files(contents: dict[Path, bytes], force: bool) -> None:
    """Check all files for conflicts before any is written."""
    if len({path.name.casefold() for path in contents}) < len(contents):
        raise InvalidValue("two process IDs differ only in case, so their file names can collide; rename a process")
    conflicts = [str(path) for path, content in contents.items() if path.exists() and path.read_bytes() != content]
    if conflicts and not force:
        raise InvalidValue(
            f"nothing was written: other content is in {', '.join(conflicts)}; pass --force to replace it"
        )
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


async def deploy_files(
    files: Annotated[list[str], Parameter(help="JSON, YAML or BPMN files.")], /, *, options: Options = Options()
) -> None:
    """Store definitions, and make them the versions that new instances use."""
    app = options.load_app()
    definitions = load_definitions(app, files)
    async with open_app(app, create=True):
        deployments = [await app.deploy(definition, activate=True, pin=False) for definition in definitions]
    if options.json:
        write_json(deployments)
    else:
        print_table([[item.id, item.version, "new, current" if item.created else "current"] for item in deployments])


def load_definitions(app: App, files: Sequence[str]) -> list[WorkflowDefinition]:
    """Validate all files before any is stored, so that an invalid one cannot cause a partial deployment."""
    definitions: dict[str, WorkflowDefinition] = {}
    config = app.settings.execution_config
    for file in files:
        results = validate_all(
            file, node_types=app.node_handlers, limits=config.limits, has_custom_evaluator=config.has_custom_evaluator
        )
        _report_import(file, results)
        try:
            check_deployable(app, results)
        except TowpathError as error:
            raise InvalidValue(str(error) if file in str(error) else f"{file}: {error}") from None
        for definition in results.definitions:
            if definitions.setdefault(definition.id, definition) != definition:
                raise InvalidValue(f"{file}: an earlier file also defines {definition.id!r}")
    return list(definitions.values())


def _read_draft(file: str, limits: Limits) -> WorkflowDefinitionDraft:
    """Read one draft. Print all diagnostics of a BPMN import, because an exception shows only the first error."""
    try:
        drafts = read_drafts(file, limits)
    except InvalidDefinition as error:
        _report_import(file, ValidationResults(errors=error.errors))
        raise
    _report_import(file, ValidationResults(warnings=drafts.warnings))
    return drafts.only()


def _report_import(file: str, results: ValidationResults) -> None:
    """Print the diagnostics of a BPMN import, so that no element is dropped silently."""
    if split_bpmn_path(file):
        for line in _format_diagnostics(file, results):
            print_error(line)
        if results.errors:
            raise InvalidValue(f"{file} cannot be imported")


def _format_diagnostics(file: str, results: ValidationResults) -> list[str]:
    groups = {"error": results.errors, "warning": results.warnings}
    return [f"{file}: {severity} {item.code}: {item.message}" for severity, items in groups.items() for item in items]


def _diagnostics_to_json(results: ValidationResults) -> dict[str, Any]:
    return {
        key: [
            {"code": item.code, "message": sanitize_text(item.message), "nodeID": item.node_id, "edgeID": item.edge_id}
            for item in items
        ]
        for key, items in {"errors": results.errors, "warnings": results.warnings}.items()
    }
