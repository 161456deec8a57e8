"""Shares work among processes with different capabilities."""
