"""Handlers of the nodes that open and complete scopes."""
