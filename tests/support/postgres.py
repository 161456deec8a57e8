"""A scratch PostgreSQL server from the installed binaries, on a free loopback port."""

import contextlib
import glob
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg


def find_binary_directory():
    """The directory that holds `initdb`, or None. Debian keeps it off the PATH."""
    initdb_path = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb_path and Path(initdb_path).resolve().parent


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get_unprivileged_user_options():
    """Options for `subprocess`. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def create_temporary_directory(prefix):
    directory = Path(tempfile.mkdtemp(prefix=prefix))
    if user := get_unprivileged_user_options():
        os.chown(directory, user["user"], user["group"])
    return directory


class ScratchPostgres:
    """`with ScratchPostgres() as server`. Keyword arguments are server settings."""

    def __init__(self, standby_of=None, **settings):
        self._primary = standby_of
        self.port = find_free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._settings = settings

    def __enter__(self):
        self.directory = create_temporary_directory("towpath-pg-")
        self.data = self.directory / "data"
        if self._primary:
            self._run("pg_basebackup", "--dbname", self._primary.url, "-R", "--checkpoint=fast", "--no-sync")
        else:
            self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": self.directory}
        with open(self.data / "postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in (settings | self._settings).items())
        self.start()
        return self

    def __exit__(self, *_):
        if (self.data / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.directory)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self.directory / "log")

    def crash(self):
        """Stops with no checkpoint, so the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def execute(self, sql, *parameters):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def _run(self, program, *arguments):
        command = [find_binary_directory() / program, "--pgdata", self.data, *arguments]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, cwd=self.directory, **get_unprivileged_user_options()
        )


@contextlib.contextmanager
def run_pgbouncer(program, server):
    """Yields the URL of a pooler in transaction mode, with fewer server connections than one app opens."""
    directory, port = create_temporary_directory("towpath-pgbouncer-"), find_free_port()
    (directory / "ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
    )
    with subprocess.Popen([program, "--quiet", "ini"], cwd=directory, **get_unprivileged_user_options()) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, "PgBouncer did not start"
                time.sleep(0.01)
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        finally:
            process.kill()
            shutil.rmtree(directory)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
