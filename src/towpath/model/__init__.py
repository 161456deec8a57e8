"""Definitions, values and times: the data that every other layer shares."""
