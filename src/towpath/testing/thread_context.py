"""Passes `current_simulation` to the threads and executor calls that a simulated handler starts.

Python starts a thread with an empty context, so its calls of the app would otherwise reach the real database.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from towpath.services.simulation import SimulationState, current_simulation

_lock = threading.Lock()
_patches = ExitStack()
_open_count = 0


@contextmanager
def propagate_simulation_to_threads() -> Iterator[None]:
    """Wraps `Thread.start` and `ThreadPoolExecutor.submit` while any simulation is open."""
    global _open_count
    with _lock:
        if _open_count == 0:
            _install_patches()
        _open_count += 1
    try:
        yield
    finally:
        with _lock:
            _open_count -= 1
            if _open_count == 0:
                _patches.close()


def _install_patches() -> None:
    original_start, original_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if simulation := current_simulation.get():
            vars(thread)["run"] = partial(_call_in_simulation, simulation, thread.run)
        original_start(thread)

    def submit(executor: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if simulation := current_simulation.get():
            function = partial(_call_in_simulation, simulation, function)
        # A pool thread that this call starts also serves later callers, so it must not inherit the simulation.
        with current_simulation.set(None):
            return original_submit(executor, function, *args, **kwargs)

    _patches.enter_context(patch.object(threading.Thread, "start", start))
    _patches.enter_context(patch.object(ThreadPoolExecutor, "submit", submit))


def _call_in_simulation(simulation: SimulationState, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with current_simulation.set(simulation):
        return function(*args, **kwargs)
