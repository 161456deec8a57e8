import gc
import os

import pytest

import towpath as tp
from tests.support.postgres import ScratchPostgres, find_binary_directory
from tests.support.processes import Processes
from tests.support.programs import skip_or_fail
from tests.support.rows import Rows


def pytest_xdist_auto_num_workers():
    """One more worker than cores, because many tests wait for a timer, a lease or another process."""
    return os.process_cpu_count() + 1


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection scans the imported modules and the collected tests again.


@pytest.fixture(scope="session")
def postgres():
    """Shared by the tests of one process. A test that stops a server starts its own."""
    if not find_binary_directory():
        skip_or_fail("PostgreSQL is not installed")
    with ScratchPostgres(fsync="off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return f"{postgres.url}?schema=test_{os.urandom(6).hex()}"


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'towpath.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def db_url(request):
    """An empty database, once on each store."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def rows(db_url):
    return Rows(db_url)


@pytest.fixture
def app(db_url):
    """An app that is not yet open."""
    return tp.App(db_url)


@pytest.fixture
def processes():
    manager = Processes()
    yield manager
    manager.kill_all()
