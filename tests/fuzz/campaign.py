"""One target under atheris. It continues after a finding, and saves the shortest input of each failure location.

A target has ``generate_seeds()``, ``mutate(rng, data, donor)``, which raises ``ValueError`` for input that has lost its
structure, and ``check_input(data)``, which returns whether the parser accepted the input and raises for a finding.
"""

import contextlib
import hashlib
import importlib
import random
import signal
import sys
import traceback
from pathlib import Path

import atheris

from tests.fuzz.__main__ import import_fuzzed_modules

CPU_SECONDS_PER_INPUT = 5
MAX_INPUT_BYTES = 30_000
MAX_MEGABYTES = 1_000


class CpuTimeout(BaseException):
    """Not an ``Exception``, so that no parser handles it as invalid input."""


def raise_timeout(*_):
    raise CpuTimeout


class Campaign:
    def __init__(self, target, output_directory):
        self.target = target
        self.output_directory = output_directory
        self.seeds = list(target.generate_seeds())
        self.min_length_by_signature = {}

    def mutate(self, data, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.85:
            with contextlib.suppress(ValueError, RecursionError):
                return self.target.mutate(rng, data, rng.choice(self.seeds))[:max_size]
        return atheris.Mutate(data, max_size)

    def run(self, data):
        # CPU time, so that load on the machine causes no timeout.
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_PER_INPUT)
        try:
            self.target.check_input(data)
        except (Exception, CpuTimeout) as error:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            self.save_finding(error, data)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def save_finding(self, error, data):
        frames = traceback.extract_tb(error.__traceback__)
        project_frames = [
            frame for frame in frames if "site-packages" not in frame.filename and frame.filename != __file__
        ]
        signature = "-".join(
            [type(error).__name__, *(f"{frame.name.strip('<>')}{frame.lineno}" for frame in project_frames[-2:])]
        )
        file = self.output_directory / f"{signature}.input"
        if signature not in self.min_length_by_signature:
            print(f"finding: {file}", flush=True)
        if len(data) < self.min_length_by_signature.get(signature, sys.maxsize):
            self.min_length_by_signature[signature] = len(data)
            file.write_bytes(data)
            file.with_suffix(".txt").write_text("".join(traceback.format_exception(error)), errors="backslashreplace")


def main(name, output_directory, seconds):
    with atheris.instrument_imports(include=["towpath"], enable_loader_override=False):
        import_fuzzed_modules()  # A lazy import after this block would not be instrumented.
    campaign = Campaign(importlib.import_module(f"tests.fuzz.targets.{name}"), Path(output_directory))
    corpus = campaign.output_directory / "corpus"
    corpus.mkdir(exist_ok=True)
    for seed in campaign.seeds:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    signal.signal(signal.SIGVTALRM, raise_timeout)
    flags = {
        "max_total_time": seconds,
        "max_len": MAX_INPUT_BYTES,
        "rss_limit_mb": MAX_MEGABYTES,
        "timeout": 120,
        "artifact_prefix": f"{output_directory}/",
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, campaign.run, custom_mutator=campaign.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
