"""Typed repositories over named SQL queries, and the drivers that run them. Only this package names a query."""
