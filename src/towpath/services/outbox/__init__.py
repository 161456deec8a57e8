"""Delivers outbox events."""
