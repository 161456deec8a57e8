"""Fuzzes the parsers: ``make fuzz ONLY="bpmn times" ARGS="--seconds 60"``. Exits with 1 after any finding."""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

TARGETS = sorted(file.stem for file in Path(__file__).with_name("targets").glob("*.py"))
FUZZED_PACKAGES = ("model", "expressions", "validation", "formats")


def import_fuzzed_modules():
    for name in FUZZED_PACKAGES:
        package = importlib.import_module(f"towpath.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def run_target(name, options):
    """Run one target in a subprocess, which libFuzzer terminates. Return True if it has no finding."""
    output_directory = options.output_directory / name
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / "log").open("wb") as log:
        command = [sys.executable, "-m", "tests.fuzz.campaign", name, output_directory, str(options.seconds)]
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    report = (output_directory / "log").read_text(errors="replace")
    findings = re.findall(r"^finding: (.*)", report, re.MULTILINE)
    if summary := re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", report):
        print(
            f"{name}: {int(summary[1]):,} executions, {int(summary[2]):,} edges, {len(findings)} findings", flush=True
        )
    else:
        print(f"{name}: stopped early; see {output_directory / 'log'}", flush=True)
    for finding in findings:
        print(f"  {finding}", flush=True)
    return not status and not findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--jobs", type=int, default=2, help="targets at a time")
    parser.add_argument("--output-directory", type=Path, default=Path("build/fuzz"), help="for corpora and logs")
    options = parser.parse_args()
    if unknown := set(options.targets).difference(TARGETS):
        parser.error(f"no target {', '.join(unknown)}; choose from {', '.join(TARGETS)}")
    if options.seconds < 1 or options.jobs < 1:
        parser.error("--seconds and --jobs must be at least 1")
    with ThreadPoolExecutor(options.jobs) as pool:
        return all(list(pool.map(partial(run_target, options=options), options.targets or TARGETS)))


if __name__ == "__main__":
    sys.exit(not main())
