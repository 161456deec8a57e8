"""Commands that maintain the database: retention and backups."""

from pathlib import Path

from towpath.cli.options import InstanceID, Options
from towpath.cli.output import print_result


async def prune_instances(
    *, older_than: str, refuse_ids_for: str = "P30D", dry_run: bool = False, options: Options = Options()
) -> None:
    """Remove finished instances with their children and history, and expired messages.

    Args:
        older_than: The minimum time since an instance ended, as an ISO 8601 duration such as P90D.
        refuse_ids_for: How long their IDs cannot be reused. Default: P30D.
        dry_run: Print the counts and remove nothing.
    """
    async with options.open_app() as app:
        report = await app.prune(older_than, refuse_ids_for=refuse_ids_for, dry_run=dry_run)
    counts = f"trees {report.trees:,}, instances {report.instances:,}, expired messages {report.expired_messages:,}"
    print_result(options.json, report, f"{'Would remove' if dry_run else 'Removed'}: {counts}")


async def erase_instance(id: InstanceID, /, *, options: Options = Options()) -> None:
    """Remove the variable values of a finished instance and its children. The history's structure is kept."""
    async with options.open_app() as app:
        count = await app.run(id).erase()
    print_result(options.json, {"erased": count}, f"Instances erased: {count:,}")


async def back_up_database(destination: Path, /, *, force: bool = False, options: Options = Options()) -> None:
    """Copy a SQLite database to one file, while it is in use.

    Args:
        destination: The file to create.
        force: Overwrite an existing file.
    """
    path = await options.load_app().backup(destination, overwrite=force)
    print_result(options.json, {"path": str(path)}, f"Backed up to {path}")
