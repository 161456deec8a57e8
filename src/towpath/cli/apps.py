"""Imports the user's `App`, or creates one without handlers, and opens it."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from towpath._util.errors import InvalidValue, NotFound
from towpath.app.app import App
from towpath.core.faults import describe_error
from towpath.storage.urls import resolve_url


def load_app(name: str | None, db: str | None = None) -> App:
    """Return the App that `name` (`module:app` or `file.py:app`) identifies. `db` overrides its database."""
    if name is None:
        return App(db)
    source, _, attribute = name.rpartition(":")
    if not (source and attribute.isidentifier()):
        source, attribute = name, ""
    module = load_module(source)
    app = getattr(module, attribute, None) if attribute else find_app(module)
    if not isinstance(app, App):
        raise InvalidValue(f"{source} has no towpath.App" + (f" named {attribute!r}" if attribute else ""))
    return override_database(app, db)


def override_database(app: App, db: str | None) -> App:
    if db is not None:
        app.settings.url = resolve_url(db)
    return app


def find_app(module: ModuleType) -> App | None:
    names = {value: name for name, value in vars(module).items() if isinstance(value, App)}
    if len(names) > 1:
        raise InvalidValue(f"{module.__name__} has several Apps ({', '.join(names.values())}); name one after a colon")
    return next(iter(names), None)


def load_module(source: str) -> ModuleType:
    """Import a dotted name or a .py file. Its output is redirected to stderr, so that it cannot corrupt JSON."""
    if "://" in source:
        raise InvalidValue("a URL is neither a module nor a .py file; name a database with --db")
    _prepend_to_sys_path(os.getcwd())
    try:
        with redirect_stdout(sys.stderr):
            return _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise InvalidValue(f"cannot import {source}: {describe_error(error)}{location}") from None


@asynccontextmanager
async def open_app(app: App, *, work: bool = False, create: bool = False) -> AsyncIterator[App]:
    """Open `app`. Unless `create` is set, a mistyped SQLite path is an error instead of a new, empty database."""
    url = app.settings.url
    path = url.removeprefix("sqlite:///")
    if not create and path != url and not os.path.exists(path):
        raise NotFound(f"there is no database at {path}; name yours with --db or $TOWPATH_DB")
    await app.open(work=work)
    try:
        yield app
    finally:
        await app.close()


def _prepend_to_sys_path(directory: str) -> None:
    if directory not in sys.path:
        sys.path.insert(0, directory)


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while loaded := sys.modules.get(name):
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
        name += "_"  # A file named like a loaded module, such as select.py, must not replace it.
    _prepend_to_sys_path(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
