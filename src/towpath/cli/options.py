"""The options that several commands share, and the parsing of their values."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, TypedDict

from cyclopts import Parameter

from towpath._util.errors import InvalidValue
from towpath._util.json_documents import InvalidDocument
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.text import abbreviate
from towpath._util.time import to_milliseconds
from towpath.formats.documents import parse_document, read_document
lazy from towpath.app.app import App
lazy from towpath.cli.apps import load_app, open_app
lazy from towpath.inputs.literals import TextLiteral
lazy from towpath.validation import NodeRules

# These are not `type` statements, so that cyclopts sees plain `Annotated` types.
Db = Annotated[str | None, Parameter(help="Database URL or SQLite file. Default: $TOWPATH_DB, else ./towpath.db.")]
AppName = Annotated[str | None, Parameter(help="module:app or file.py:app, for your effects, node types and database.")]
Json = Annotated[bool, Parameter(help="Print JSON, for scripts.")]
Context = Annotated[str | None, Parameter(help="Variables: a JSON object, or a JSON or YAML file.")]
StartLabels = Annotated[
    list[str] | None, Parameter(name="--label", negative=(), help="A label, as name=value. Repeat it for several.")
]
InstanceID = Annotated[str, Parameter(help="The ID of the instance.")]
Payload = Annotated[str | None, Parameter(help="A JSON value, or a JSON or YAML file.")]

_JSON_VALUE = re.compile(r'\s*(?:[{["].*|true|false|null|-?\d[\d.eE+-]*|)\s*', re.DOTALL)


@Parameter(name="*")
@dataclass(frozen=True)
class Options:
    db: Db = None
    app: AppName = None
    json: Json = False

    def load_app(self) -> App:
        return load_app(self.app, self.db)

    def open_app(self) -> AbstractAsyncContextManager[App]:
        return open_app(self.load_app())


@dataclass(frozen=True)
class PageOptions(Options):
    limit: Annotated[int, Parameter(help="The page size. Default: 100.")] = 100
    cursor: Annotated[str | None, Parameter(help="The cursor that the previous page printed.")] = None


def read_value(text: str | None, option: str, app: App, keeps_literals: bool = False) -> Any:
    """Parse `text` as JSON if it has the form of a JSON value. Otherwise read the file that it names."""
    if text is None:
        return None
    is_inline, limits = _JSON_VALUE.fullmatch(text), app.settings.execution_config.limits
    try:
        if is_inline:
            return parse_document(os.fsencode(text), yaml=False, limits=limits, keeps_literals=keeps_literals)
        return read_document(text, limits, "value", keeps_literals)
    except InvalidDocument as error:
        hint = "" if is_inline or os.path.exists(text) else "; give a file, or JSON with text in double quotes"
        raise InvalidValue(f"{option}: {error}{hint}") from None


def read_context(text: str | None, app: App, keeps_literals: bool = False) -> dict[str, Any]:
    context = {} if text is None else read_value(text, "--context", app, keeps_literals)
    if not isinstance(context, dict):
        raise InvalidValue('--context must map names to values, such as {"amount": 120}')
    return context


def read_start_variables(context: str | None, assignments: Iterable[str], app: App) -> dict[str, Any]:
    """Combine `--context` with `name=value` arguments. The result has literals, for `resolve_start_variables`."""
    variables, assigned_names = read_context(context, app, keeps_literals=True), set[str]()
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not (name and separator):
            raise InvalidValue(f"expected a variable as name=value, got {abbreviate(assignment)}")
        if name in assigned_names:
            raise InvalidValue(f"the variable {abbreviate(name)} is assigned twice")
        assigned_names.add(name)
        value = text
        if _JSON_VALUE.fullmatch(text):
            with suppress(InvalidValue):  # Text that is not JSON, such as 007, is a string.
                value = read_value(text, name, app, keeps_literals=True)
        variables[name] = TextLiteral(text, value)
    return variables


class ValidationOptions(TypedDict):
    limits: Limits
    node_types: NotRequired[Mapping[str, NodeRules]]
    has_custom_evaluator: NotRequired[bool]


def get_validation_options(app: str | None) -> ValidationOptions:
    """Return the keyword arguments of the validator for `--app`. Without an app, the runtime is not imported."""
    if app is None:
        return {"limits": DEFAULT_LIMITS}
    loaded_app = load_app(app)
    config = loaded_app.settings.execution_config
    return {
        "node_types": loaded_app.node_handlers,
        "limits": config.limits,
        "has_custom_evaluator": config.has_custom_evaluator,
    }


def parse_seconds(text: str, option: str) -> float:
    """Parse a number of seconds or an ISO 8601 duration."""
    duration: str | float
    try:
        duration = float(text)
    except ValueError:
        duration = text
    try:
        return to_milliseconds(duration) / 1000
    except InvalidValue as error:
        raise InvalidValue(f"{option}: {error}") from None
