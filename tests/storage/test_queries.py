"""Only the storage package names a query, and it uses each one."""

import ast
from pathlib import Path

import towpath
from towpath.storage.commit import _STATEMENT_ORDER
from towpath.storage.database import load_queries

PACKAGE_DIRECTORY = Path(towpath.__file__).parent
STORAGE_DIRECTORY = PACKAGE_DIRECTORY / "storage"
QUERY_NAMES = load_queries("sqlite").keys() | load_queries("postgres").keys()
QUERY_CONSTRUCTORS = {"query", "Query", "Check"}


def walk_modules(paths):
    for path in paths:
        name = path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield name, node


def test_no_module_outside_storage_names_a_query():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if not path.is_relative_to(STORAGE_DIRECTORY)]
    violations = []
    for path, node in walk_modules(paths):
        if isinstance(node, ast.Constant) and node.value in QUERY_NAMES:
            violations.append((path, node.value))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("towpath.storage"):
            violations += [(path, alias.name) for alias in node.names if alias.name in QUERY_CONSTRUCTORS]
    assert violations == []


def test_every_named_query_is_used():
    nodes = walk_modules(STORAGE_DIRECTORY.rglob("*.py"))
    literals = [node.value for _, node in nodes if isinstance(node, ast.Constant) and node.value in QUERY_NAMES]
    # An entry in the commit's statement order is not a use.
    assert [name for name in QUERY_NAMES if literals.count(name) <= (name in _STATEMENT_ORDER)] == []
    assert _STATEMENT_ORDER.keys() <= QUERY_NAMES
