"""Phases 2 to 6 under the `bpmn` rules. Each SCOPE is checked separately, and is an activity in its parent."""
