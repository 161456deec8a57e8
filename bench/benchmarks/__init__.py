"""Every benchmark, in table order. A function's name is the benchmark's name; its docstring is the title."""

from bench.benchmarks import console, durability, embedded, growth, http, mixed, postgres, scale, throughput

BENCHMARKS = {
    benchmark.__name__: benchmark
    for module in (throughput, postgres, http, console, mixed, embedded, growth, scale, durability)
    for benchmark in module.BENCHMARKS
}
