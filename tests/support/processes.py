"""Real processes that start quickly: each is forked from a server that has already imported Towpath."""

import asyncio
import multiprocessing

from tests.support.flows import wait_until


class Processes:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["pytest", "towpath.app.app"])
        self._started = []

    def start(self, main, *args):
        """`main` is an async function of a module in `tests.support`."""
        process = self._context.Process(target=_run, args=(main, args))
        process.start()
        self._started.append(process)
        return process

    async def wait_for_exit_code(self, process):
        await wait_until(lambda: process.exitcode is not None)
        return process.exitcode

    def kill_all(self):
        for process in self._started:
            process.kill()
            process.join()


def _run(main, args):
    asyncio.run(main(*args))


def append_record(path, line):
    """Append a line for the test to read. The file is closed, so the line survives SIGKILL."""
    with open(path, "a") as file:
        file.write(f"{line}\n")


def read_records(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []
