"""Third-party test data, which is not part of the repository and is expected in `../shared/data`."""

from pathlib import Path

from tests.support.programs import skip_or_fail

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"


def require_shared_data(relative_path):
    """Return the path of a file or directory of the test data. If it is absent, skip the test, or fail it under CI."""
    path = DATA_DIRECTORY / relative_path
    return path if path.exists() else skip_or_fail(f"the test data {path} does not exist")
