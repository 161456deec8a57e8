"""Applies triggers to instances: the pure `apply_requests`, and the group commit around it for SQL databases."""
