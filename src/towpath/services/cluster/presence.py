"""Process liveness: renews this process's record, and decides when another process counts as dead."""

import time
from contextlib import suppress

from towpath._util.errors import StoreError
from towpath.engine.catalog import ProcessRecord, log_version_changes
from towpath.services.polling import PollingThread
from towpath.storage.database import Database

RENEWALS_PER_LEASE = 4
_EXPIRY_MARGIN_MS = 20


class OutageDetector:
    """Distinguishes a dead process from one that, like this one, could not reach the database.

    Without it, each outage longer than a lease would restart all running jobs, and four would make them incidents.
    """

    def __init__(self, lease_ms: int) -> None:
        self._max_renewal_gap_s = lease_ms / 1000 / 2
        self._last_renewal_s: float | None = None
        self._renewal_count = 0
        self._recovered_at_count = 0
        """The value of `_renewal_count` at which a full lease period has passed since this process's last outage."""
        self._take_over_at_count: int | None = None

    def record_renewal(self) -> None:
        """Called from the thread that renews the lease."""
        if self._is_renewal_overdue():
            self._recovered_at_count = self._compute_recovery_count()
        self._renewal_count += 1
        self._last_renewal_s = time.monotonic()

    def should_take_over(self, has_expired_lease: bool) -> bool:
        """The delay is fixed when it begins, so that a process whose renewals are always late still takes over."""
        if has_expired_lease and self._take_over_at_count is None:
            is_overdue = self._is_renewal_overdue()
            self._take_over_at_count = self._compute_recovery_count() if is_overdue else self._recovered_at_count
        if has_expired_lease and self._renewal_count < (self._take_over_at_count or 0):
            return False
        self._take_over_at_count = None
        return has_expired_lease

    def _is_renewal_overdue(self) -> bool:
        return self._last_renewal_s is not None and time.monotonic() - self._last_renewal_s > self._max_renewal_gap_s

    def _compute_recovery_count(self) -> int:
        return self._renewal_count + 1 + RENEWALS_PER_LEASE


class Presence:
    """Renews the record from a thread, so that a blocked event loop cannot expire its pins and capabilities."""

    def __init__(self, database: Database, record: ProcessRecord, lease_ms: int) -> None:
        self._database, self._record = database, record
        self._interval_s = lease_ms / 1000 / RENEWALS_PER_LEASE
        self._outages = OutageDetector(lease_ms)
        self.service = PollingThread(
            "towpath-presence",
            "renew this process's pins and capabilities",
            self._renew_record,
            error_delay_s=self._interval_s,
            finalize=self._delete_record,
        )
        """Stopping it deletes the record, so that a process that is shutting down gets no new work."""

    async def open(self, *, renews: bool) -> None:
        if self._record.needs_renewal():
            renewal = await self._database.write(self._record.renew(self._database.now_ms()))
            log_version_changes(renewal.version_changes)
        if renews:
            self.service.start()

    async def close(self) -> None:
        await self.service.close()
        if self._record.is_stored:
            with suppress(StoreError):  # If this fails, the record expires.
                log_version_changes(await self._database.write(self._record.delete(self._database.now_ms())))

    def _renew_record(self) -> float:
        """The next renewal is no later than the expiry of another process's record, whose pins it then removes."""
        if not self._record.needs_renewal():
            return self._interval_s
        now_ms = self._database.now_ms()
        # After an outage every record has expired, and the other processes need time to renew theirs.
        procedure = self._record.renew(now_ms, delete_expired=self._outages.should_take_over(True))
        renewal = self._database.write_blocking(procedure)
        self._outages.record_renewal()
        log_version_changes(renewal.version_changes)
        if renewal.next_expiry_ms is None:
            return self._interval_s
        return min(self._interval_s, (renewal.next_expiry_ms - now_ms + _EXPIRY_MARGIN_MS) / 1000)

    def _delete_record(self) -> None:
        if self._record.is_stored:
            with suppress(StoreError):
                log_version_changes(self._database.write_blocking(self._record.delete(self._database.now_ms())))
                self._record.is_stored = False
