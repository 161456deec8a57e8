"""Handlers of gateways."""
