"""Each driver is a process that takes a `Load` as a JSON argument and prints a `Result` as JSON."""
