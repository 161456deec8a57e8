import inspect

import towpath
import towpath.testing
from tests.contracts.surfaces import DOCUMENTED_MEMBERS


def list_public_objects():
    app = towpath.App("memory://")
    objects = {name: getattr(module, name) for module in (towpath, towpath.testing) for name in module.__all__}
    objects |= {f"app.{name}": type(getattr(app, name)) for name in ("jobs", "outbox", "overview", "sync")}
    return {name: value for name, value in objects.items() if inspect.isclass(value) or inspect.isfunction(value)}


def list_public_methods(cls):
    """The `test_` methods of the adapter contracts are omitted: pytest calls them, and their names state the rule."""
    members = {name for base in cls.__mro__ if base.__module__.startswith("towpath") for name in vars(base)}
    for name in sorted(members & DOCUMENTED_MEMBERS.get(cls.__name__, members)):
        value = getattr(cls, name, None)
        if not name.startswith(("_", "test_")) and (inspect.isroutine(value) or isinstance(value, property)):
            yield name, value


def test_every_public_name_has_its_own_docstring():
    assert [name for name, value in list_public_objects().items() if not value.__doc__] == []


def test_every_public_method_has_or_inherits_a_docstring():
    classes = {name: value for name, value in list_public_objects().items() if inspect.isclass(value)}
    methods = {f"{name}.{member}": value for name, cls in classes.items() for member, value in list_public_methods(cls)}
    assert "app.jobs.complete" in methods
    assert [name for name, method in methods.items() if not inspect.getdoc(method)] == []
