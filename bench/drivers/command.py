"""`towpath validate` as a process of its own."""

import subprocess
import sys
from importlib.resources import files

from bench.drivers import timing
from bench.drivers.protocol import Load, Result, check, serve


def run(load: Load) -> Result:
    command = [sys.executable, "-m", "towpath", "validate", str(files("towpath.demo") / "order.yaml")]

    def validate() -> int:
        check("verdict", subprocess.check_output(command, text=True).split()[-1], "valid")
        return 1

    return timing.measure_best(load, {"": timing.repeat_batch(validate)})


if __name__ == "__main__":
    serve("Towpath", run)
