"""Runs the examples of each page, in order, in a temporary directory.

A block with title="name" is written to that file, a python block is run, and so is each `$ towpath` line of a console
block. A block marked `fragment` is not run.
"""

import ast
import asyncio
import inspect
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

import towpath as tp
from towpath.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def iterate_blocks(page):
    for language, info, text in BLOCK.findall(page.read_text("utf-8")):
        title = re.search(r'title="([^"]+)"', info)
        if title:
            yield "file", title[1], text
        elif "fragment" not in info and language in ("python", "console"):
            yield language, None, text


def run_command(line):
    arguments = shlex.split(line.removeprefix("$ towpath"), comments=True)
    target = arguments.pop() if arguments[-2:-1] == [">"] else None
    process = subprocess.run(
        [sys.executable, "-m", "towpath", *(arguments[:-1] if target else arguments)], capture_output=True, text=True
    )
    if target:
        Path(target).write_text(process.stdout)
    expected = 1 if "# exits 1" in line else 0
    assert process.returncode == expected and "Traceback" not in process.stderr, (
        f"{line}\n{process.stdout}{process.stderr}"
    )


async def run_page(page):
    namespace = vars(sys.modules.setdefault("page", ModuleType("page")))
    namespace["__builtins__"] = __builtins__  # Every imported module has it, and subclassing a generic class needs it.
    for kind, name, text in iterate_blocks(page):
        if kind == "file":
            Path(name).write_text(text, "utf-8")
        elif kind == "console":
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("$ towpath"):
                    run_command(line)
        else:
            code = compile(text, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            block = FunctionType(code, namespace)
            if code.co_flags & inspect.CO_COROUTINE:
                await block()
            else:
                # In a thread, so that a block may call asyncio.run or app.sync as a script would.
                await asyncio.to_thread(block)


@pytest.mark.parametrize("page", [page for page in PAGES if any(iterate_blocks(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    process = subprocess.run(
        [sys.executable, __file__, page], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_is_in_the_docs():
    code = [text for page in PAGES for text in re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.DOTALL)]
    assert set(tp.__all__) - set(re.findall(r"\w+", " ".join(code))) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_names_that_a_page_uses_are_public(page):
    assert set(re.findall(r"\btp\.(\w+)", page.read_text("utf-8"))) - set(tp.__all__) == set()


def test_every_command_is_in_the_docs():
    listed = re.findall(r"`(\w+)", " ".join(re.findall(r"^\|[^|]+", (ROOT / "docs/cli.md").read_text("utf-8"), re.M)))
    assert set(COMMANDS) - set(listed) == set()


def test_architecture_page_lists_the_layers_in_order():
    [contract] = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"^\| (`[\w`, ]+`) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"]


if __name__ == "__main__":
    sys.path.insert(0, "")
    asyncio.run(run_page(Path(sys.argv[1])))
