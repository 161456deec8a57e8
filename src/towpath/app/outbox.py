"""`app.outbox`: registers the receivers of events, and manages undelivered events."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.text import check_name
from towpath.app.session import Session
from towpath.core.changes import OutboxEvent
from towpath.services.jobs.handlers import Duration, Retry
from towpath.services.outbox.receivers import Receiver, Subscriber
from towpath.services.outbox.signing import OutboxSigner, check_signer
from towpath.storage import outbox
from towpath.storage.database import Procedure, write_with_retry
from towpath.storage.listings import Page
lazy from towpath.services.outbox.webhooks import HttpReceiver

_DEFAULT_WEBHOOK_RETRY = Retry(attempts=600)
"""With the default delays, the attempts span about a day."""


class AppOutbox:
    """Receivers are registered before the app is opened. The other methods raise `NotFound` for an unknown receiver."""

    def __init__(self, get_session: Callable[[], Session], add_receiver: Callable[[Receiver], None]) -> None:
        self._get_session, self._add_receiver = get_session, add_receiver

    def post_to(
        self,
        name: str,
        url: str,
        *,
        types: str | Iterable[str] = "*",
        headers: Mapping[str, str] | None = None,
        retry: Retry = _DEFAULT_WEBHOOK_RETRY,
        timeout: Duration = "PT15S",
        concurrency: int = 4,
        signer: OutboxSigner | None = None,
    ) -> None:
        """Register a receiver that gets signed events by HTTP POST.

        Args:
            name: The receiver's name. It is stored, logged and listed; `url` and `headers` are not.
            url: The endpoint.
            types: The event types to send. `*` means all.
            headers: Additional request headers.
            retry: The retry policy. An event that exhausts it is dead-lettered.
            timeout: The time limit of one request.
            concurrency: The maximum number of simultaneous requests.
            signer: Signs the requests to this receiver instead of the default signer.
        """
        if isinstance(name, str) and "://" in name:
            raise InvalidValue("post_to takes a name first, and then the URL")
        self._add_receiver(
            HttpReceiver(url, headers or {}, check_signer(signer, "signer"), name, types, retry, timeout, concurrency)
        )

    def on[F: Callable[[OutboxEvent], object]](
        self,
        *types: str,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration = "PT30S",
        concurrency: int = 1,
    ) -> Callable[[F], F]:
        """Subscribe the decorated function to events.

        Args:
            types: The event types. `*` means all.
            name: The receiver name under which events are stored. By default, the function's name.
            retry: The retry policy. An event that exhausts it is dead-lettered.
            timeout: The time limit of one call.
            concurrency: The maximum number of simultaneous calls.
        """
        if not all(isinstance(type, str) for type in types):
            raise InvalidValue('name the event types, as in @app.on("instance.completed")')

        def subscribe(function: F) -> F:
            receiver_name = name or getattr(function, "__name__", "")
            self._add_receiver(Subscriber(function, receiver_name, types, retry or Retry(), timeout, concurrency))
            return function

        return subscribe

    async def signer(self, receiver: str | None = None, *, inbound: bool = False) -> OutboxSigner:
        """Return the signer of `receiver` (by default the only one), or with `inbound` that of incoming webhooks."""
        session = self._get_session()
        if inbound:
            if receiver is not None:
                raise InvalidValue("name a receiver or ask for the inbound secret, not both")
            return await session.secrets.get_inbound_signer()
        name = await self._check_receiver(receiver) or await session.secrets.find_only_url_receiver()
        if name is None:
            return await session.secrets.get_default_signer()
        configured = self._get_session().settings.receivers.get(name)
        if isinstance(configured, Subscriber):
            raise InvalidValue(f"receiver {name!r} is a function, so its events are not signed")
        return (configured and configured.signer) or await session.secrets.get_receiver_signer(name)

    async def secrets(self, receiver: str | None = None, *, inbound: bool = False) -> list[str]:
        """Return the secrets of `signer(receiver, inbound=inbound)`, to share with the other party."""
        return (await self.signer(receiver, inbound=inbound)).reveal()

    async def events(
        self, receiver: str | None = None, *, given_up: bool = False, limit: int = 100, cursor: str | None = None
    ) -> Page[outbox.UndeliveredEvent]:
        """Return a page of undelivered events, oldest first. With `given_up`, only the dead-lettered ones."""
        name = await self._check_receiver(receiver)
        return await self._get_session().database.read(outbox.list_events(name, given_up, limit, cursor))

    async def resend(self, receiver: str | None = None, *, id: str | None = None) -> int:
        """Make the failed events of `receiver`, or the event `id`, due now with all attempts. Return their count.

        This includes dead-lettered events. It also re-enables a receiver that answered 410, and ends a `Retry-After`.
        """
        name = await self._check_receiver(receiver)
        resend = partial(outbox.resend_events, name, now_ms=self._get_session().database.now_ms())
        count = await self._change_events(resend, id, "has failed")
        if name or id is None:
            await self._write(partial(outbox.resume_receivers, name))
        self._get_session().relay.end_pauses(receiver)
        return count

    async def discard(self, receiver: str, *, id: str | None = None) -> int:
        """Delete the dead-lettered events of `receiver`, or only the event `id`. Return their count."""
        name = await self._check_receiver(check_name(receiver, "a receiver's name"))
        return await self._change_events(partial(outbox.discard_events, name), id, "is given up")

    async def receivers(self) -> list[outbox.ReceiverStatus]:
        """Return every receiver in the database, including those that this process has not configured."""
        return await self._get_session().database.read(outbox.list_receivers())

    async def forget(self, receiver: str, *, type: str | None = None, discard: bool = False) -> int:
        """Stop storing events for `receiver`, or only those of `type`. Return how many `discard` deleted."""
        name, type_filter = check_name(receiver, "a receiver's name"), _check_filter(type, "an event type")
        configured = self._get_session().settings.receivers.get(name)
        if configured and (type is None or type in configured.types):
            raise InvalidValue(f"this app has the receiver {name!r} configured, and would register it again")
        return await self._write(lambda: outbox.remove_receiver(name, type_filter, discard))

    async def _check_receiver(self, receiver: str | None) -> str:
        """Reject an unknown name, which would otherwise look like a receiver without undelivered events."""
        if name := _check_filter(receiver, "a receiver's name"):
            await self._get_session().database.read(outbox.check_receiver_exists(name))
        return name

    async def _change_events(self, change: Callable[[str], Procedure[int]], id: str | None, condition: str) -> int:
        count = await self._write(partial(change, _check_filter(id, "an event id")))
        if id and not count:
            raise NotFound(f"there is no event {id!r} that {condition} and is not being sent")
        return count

    async def _write[T](self, procedure: Callable[[], Procedure[T]]) -> T:
        return await write_with_retry(self._get_session().database, procedure)


def _check_filter(value: str | None, description: str) -> str:
    return "" if value is None else check_name(value, description)
