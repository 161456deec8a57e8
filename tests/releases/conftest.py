import os
import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.releases.write import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda directory: directory.name)
def release(request):
    return request.param


@pytest.fixture(params=["sqlite", "postgres"])
def stored_url(request, release, tmp_path):
    script = (release / f"{request.param}.sql").read_text()
    if request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "stored.db")) as db:
            db.executescript(script)
        return f"sqlite:///{tmp_path / 'stored.db'}"
    server, name = request.getfixturevalue("postgres"), f"release_{os.urandom(4).hex()}"
    server.execute(f"CREATE DATABASE {name}")
    url = server.url.rpartition("/")[0] + "/" + name
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(script)
    return url
