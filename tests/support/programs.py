"""Programs that some tests need. Without one a test skips, except in CI, where a skip would go unnoticed."""

import os
import shutil

import pytest


def skip_or_fail(reason):
    """Ends the test or fixture: a skip, or under CI=true a failure."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}, and CI may not skip", pytrace=False)
    pytest.skip(reason)


def require_program(name):
    """The program's path."""
    return shutil.which(name) or skip_or_fail(f"{name} is not installed")
