"""Errors, values, time and concurrency helpers that every layer may use."""
