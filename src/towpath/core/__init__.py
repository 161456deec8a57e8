"""The execution semantics, with no I/O, clock, randomness or recursion over the graph."""
