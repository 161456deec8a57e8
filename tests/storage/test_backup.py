import asyncio
import os
import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context
from tests.support.messaging import build_message_event
from tests.support.postgres import find_binary_directory
from tests.support.releases import create_initial_schema, create_postgres_database
from tests.support.rows import Rows
from towpath.cli import main
from towpath.testing import Simulation

PAYMENT = build_sequence(paid=build_message_event(key="order"))


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_modes(directory):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()}


async def assert_instance_finishes(url, order):
    async with tp.App(url) as app:
        await app.send("paid", key=order, payload="yes")
        assert await wait_for_context(app.run(f"order-{order}")) == {"order": order, "got": "yes"}


async def test_new_files_are_private_and_an_existing_mode_stays(tmp_path):
    (tmp_path / "shared.db").touch(0o640)
    (tmp_path / "link.db").symlink_to("new.db")
    async with tp.App(tmp_path / "link.db"), tp.App(tmp_path / "shared.db"):
        modes = get_modes(tmp_path)
    for suffix in "", "-wal", "-shm":
        assert (modes[f"new.db{suffix}"], modes[f"shared.db{suffix}"]) == (0o600, 0o640)


async def test_backup_under_load_restores_every_acknowledged_start(sqlite_url, tmp_path):
    (directory := tmp_path / "backups").mkdir()
    async with tp.App(sqlite_url) as app:
        await app.deploy(PAYMENT)
        starts = [app.start("flow", {"order": order}, id=f"order-{order}") for order in range(200)]
        await asyncio.gather(*starts[:100])
        path, *_ = await asyncio.gather(app.backup(directory / "copy.db"), *starts[100:])
    assert path == directory / "copy.db" and get_modes(directory) == {"copy.db": 0o600}
    rows = Rows(f"sqlite:///{path}")
    assert rows("PRAGMA integrity_check") == [("ok",)]
    assert {id for (id,) in rows("SELECT id FROM tp.instances")} >= {f"order-{order}" for order in range(100)}
    await assert_instance_finishes(path, 99)


def test_backup_needs_no_lock_and_does_not_migrate(sqlite_url, tmp_path):
    create_initial_schema(sqlite_url)
    with closing(sqlite3.connect(tmp_path / "towpath.db", autocommit=True)) as db:
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE orders (id); BEGIN; INSERT INTO orders VALUES (1)")
        tp.App(sqlite_url).sync.backup(tmp_path / "library.db")
        assert main(["backup", str(tmp_path / "command.db"), "--db", sqlite_url]) == 0
    for name in "towpath.db", "library.db", "command.db":
        rows = Rows(f"sqlite:///{tmp_path / name}")
        assert rows("SELECT version, (SELECT count(*) FROM orders) FROM tp.schema") == [(1, 0)]


def test_backup_replaces_a_file_only_on_request_and_only_with_a_complete_copy(sqlite_url, tmp_path):
    (previous := tmp_path / "copy.db").write_text("previous")
    (tmp_path / "broken.db").write_text("no database\n" * 100)
    create_initial_schema(sqlite_url)
    with pytest.raises(tp.InvalidValue, match="exists"):
        tp.App(sqlite_url).sync.backup(previous)
    with pytest.raises(tp.StoreError, match="not a database"):
        tp.App(tmp_path / "broken.db").sync.backup(previous, overwrite=True)
    assert previous.read_text() == "previous" and get_modes(tmp_path).keys() == {"copy.db", "broken.db", "towpath.db"}
    assert main(["backup", str(previous), "--force", "--db", sqlite_url]) == 0
    assert Rows(f"sqlite:///{previous}")("SELECT version FROM tp.schema") == [(1,)]


@pytest.mark.parametrize(
    ("url", "destination", "cause"),
    [
        ("shop.db", "shop.db", "database itself"),
        ("shop.db", "shop.db-wal", "database itself"),
        ("shop.db", ".", "not a regular file"),
        ("shop.db", "absent/copy.db", "absent does not exist"),
        ("shop.db", "crashed.db", "crashed.db-wal exists"),
        ("absent.db", "copy.db", "no database"),
        ("memory://", "copy.db", "memory://"),
        ("postgresql://shop@db.invalid/shop", "copy.db", "pg_dump"),
    ],
)
async def test_backup_rejects_bad_arguments(tmp_path, monkeypatch, url, destination, cause):
    monkeypatch.chdir(tmp_path)
    create_initial_schema("sqlite:///shop.db")
    (tmp_path / "crashed.db-wal").touch()
    with pytest.raises(tp.TowpathError, match=cause):
        await tp.App(url).backup(destination, overwrite=True)
    assert get_modes(tmp_path).keys() == {"shop.db", "crashed.db-wal"}


async def test_simulated_handler_cannot_back_up_the_real_database(sqlite_url, tmp_path):
    create_initial_schema(sqlite_url)
    app = tp.App(sqlite_url)

    @app.task
    async def work():
        try:
            await app.backup(tmp_path / "copy.db")
        except tp.InvalidValue as error:
            return str(error)

    async with Simulation(app) as simulation:
        await simulation.deploy(build_sequence(a=build_task(result="error")))
        assert "simulated handler" in (await simulation.start("flow")).context["error"]
    assert not (tmp_path / "copy.db").exists()


async def test_pg_dump_as_documented_restores_a_waiting_instance(postgres, postgres_url, tmp_path):
    schema, restored_url = postgres_url.partition("?schema=")[2], create_postgres_database(postgres)
    async with tp.App(postgres_url) as app:
        await deploy_and_start(app, PAYMENT, {"order": 1}, id="order-1")
        dump_options = ["--format=custom", f"--schema={schema}", "--file=shop.dump", postgres.url]
        subprocess.run([find_binary_directory() / "pg_dump", *dump_options], cwd=tmp_path, check=True)
    restore_options = ["--single-transaction", "--no-owner", f"--dbname={restored_url}", "shop.dump"]
    subprocess.run([find_binary_directory() / "pg_restore", *restore_options], cwd=tmp_path, check=True)
    await assert_instance_finishes(f"{restored_url}?schema={schema}", 1)
