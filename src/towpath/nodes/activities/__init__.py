"""Handlers of activities."""
