"""Measure Towpath beside SpiffWorkflow and DBOS. Exits with 1 if a goal is missed or a driver fails."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import report
from bench.benchmarks import BENCHMARKS
from bench.chart import render_chart
from bench.harness import Bench, BenchmarkUnavailable


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the benchmarks to run (default: all)")
    parser.add_argument("--list", action="store_true", help="list the benchmarks")
    parser.add_argument("--seconds", type=float, default=0.5, help="the shortest round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=8, help="the best one counts (default: %(default)s)")
    parser.add_argument("--passes", type=int, default=1, help="repeat all, and keep each engine's best figure")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also write an SVG chart")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", dest="show", action="store_const", const=report.print_json, help="print JSON")
    output.add_argument(
        "--markdown", dest="show", action="store_const", const=report.print_markdown, help="print a Markdown table"
    )
    parser.set_defaults(show=report.print_table)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    if args.rounds < 1 or not args.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    return args


def _run_benchmark(bench: Bench, name: str) -> report.Row:
    benchmark = BENCHMARKS[name]
    print(f"measuring {name}", file=sys.stderr)
    try:
        return report.Row(name, benchmark.__doc__, benchmark(bench))
    except BenchmarkUnavailable as reason:
        return report.Row(name, benchmark.__doc__, skipped=str(reason))
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        return report.Row(name, benchmark.__doc__, error="a driver failed; see stderr")


def _run_pass(args: argparse.Namespace) -> list[report.Row]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as directory,
        contextlib.closing(Bench(Path(directory), args.seconds, args.rounds)) as bench,
    ):
        return [_run_benchmark(bench, name) for name in args.names or BENCHMARKS]


def _merge_rows(first: report.Row, second: report.Row) -> report.Row:
    """A driver that failed in any pass stays a failure."""
    if first.outcome and second.outcome:
        return report.Row(first.name, first.measure, first.outcome.merge_best(second.outcome))
    return second if first.outcome else first


def main() -> int:
    args = _parse_arguments()
    if args.list:
        for name, benchmark in BENCHMARKS.items():
            print(f"{name:16} {benchmark.__doc__}")
        return 0
    rows = _run_pass(args)
    for _ in range(args.passes - 1):
        rows = [_merge_rows(*pair) for pair in zip(rows, _run_pass(args), strict=True)]
    args.show(rows)
    if args.chart:
        args.chart.write_text(render_chart(rows), "utf-8")
    return int(any(row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
