"""Resolves the annotations of a handler or an effect, including names imported under `TYPE_CHECKING`."""

import ast
import inspect
import linecache
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import resolve_name
from typing import Any, get_type_hints

from towpath._util.type_inspection import cache_by_annotation

_DEFAULT_MODULES = ("builtins", "collections.abc", "typing", "decimal", "uuid", "towpath")
"""Searched for a name if the source of the handler's module is unavailable."""


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, with a `ForwardRef` instead of a `NameError` for an annotation with an undefined name."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


@cache_by_annotation
def resolve_result_type(function: Callable[..., Any]) -> Any:
    """Return the return annotation, or `Any` if it is absent or cannot be resolved."""
    with suppress(Exception):  # A result is checked when it is stored, with or without an annotation.
        signature = get_signature(function)
        if signature.return_annotation is not signature.empty:
            return resolve_annotation(function, signature.return_annotation, {})
    return Any


def resolve_annotation(
    function: Callable[..., Any], annotation: Any, default_names: dict[str, Any], *, may_import: bool = True
) -> Any:
    """Evaluate `annotation`. Raise `NameError` or `ImportError` if a name in it is neither defined nor importable.

    `may_import` must be false while the function's module is being imported, when an import cycle can be open.
    """
    annotated_class = type("Parameter", (), {"__annotations__": {"value": annotation}})
    definition = _get_definition(function)
    module_globals = getattr(definition, "__globals__", {})
    names = {parameter.__name__: parameter for parameter in getattr(definition, "__type_params__", ())}
    while True:
        try:
            return get_type_hints(annotated_class, module_globals, names, include_extras=True)["value"]
        except NameError as error:
            if not may_import or error.name is None or error.name in names:
                raise
            names[error.name] = _import_name(definition, error, default_names)


def _get_definition(function: Any) -> Any:
    """Return the function that has the annotations of a partial, a decorated function or a callable object."""
    function = inspect.unwrap(function)
    if hasattr(function, "func"):
        return _get_definition(function.func)
    if inspect.isroutine(function):
        return function
    return inspect.unwrap(getattr(function, "__init__" if isinstance(function, type) else "__call__"))


def _import_name(definition: Any, error: NameError, default_names: dict[str, Any]) -> Any:
    name, module_globals = error.name or "", getattr(definition, "__globals__", {})
    lines = linecache.getlines(definition.__code__.co_filename, module_globals) if module_globals else []
    values = list(_import_type_checking_name("".join(lines), name, module_globals.get("__package__")))
    if values:
        return values[-1]
    if name in default_names:
        return default_names[name]
    for module_name in () if lines else _DEFAULT_MODULES:
        if hasattr(module := import_module(module_name), name):
            return getattr(module, name)
    raise error


def _import_type_checking_name(source: str, name: str, package: str | None) -> Iterator[Any]:
    """Run each import under `if TYPE_CHECKING:` that binds `name`. No import cycle is open when a handler is called."""
    for block in ast.walk(ast.parse(source)):
        if not (isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")):
            continue
        for node in (node for statement in block.body for node in ast.walk(statement)):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) != name:
                    continue
                if isinstance(node, ast.Import):
                    module = import_module(alias.name)
                    yield module if alias.asname else import_module(name)
                else:
                    module_name = resolve_name("." * node.level + (node.module or ""), package)
                    yield getattr(__import__(module_name, fromlist=[alias.name]), alias.name)
