"""The background services of an open `App`."""
