"""Finds and counts instances by any combination of filters, and maintains the indexes for that."""
