"""Test workflows on the real engine and store, with a fake clock."""

from towpath.testing.contracts import ActivityLogStorageContract, InstanceLockContract, StateStorageContract
from towpath.testing.observation import Observation
from towpath.testing.scenario import Scenario, StepReport, play_scenario, read_scenario, run_scenario
from towpath.testing.simulation import Simulation

__all__ = [
    "ActivityLogStorageContract",
    "InstanceLockContract",
    "Observation",
    "Scenario",
    "Simulation",
    "StateStorageContract",
    "StepReport",
    "play_scenario",
    "read_scenario",
    "run_scenario",
]
