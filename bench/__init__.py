"""Towpath beside its peers. `python -m bench --help` shows the commands; docs/performance.md gives the method."""
