"""Commands for the outbox. They deliver no events; a worker does."""

from towpath.cli.options import Options, PageOptions
from towpath.cli.output import format_time, print_error, print_page, print_result, write_json
from towpath.services.outbox.signing import INBOUND_SECRET_VARIABLE, SECRET_VARIABLE, OutboxSigner
from towpath.storage.listings import Page
from towpath.storage.outbox import ReceiverStatus, UndeliveredEvent


async def list_events(
    receiver: str | None = None, /, *, given_up: bool = False, options: PageOptions = PageOptions()
) -> None:
    """List the outbox events that have not been delivered, oldest first.

    Args:
        receiver: Only the events for this receiver.
        given_up: Only dead-lettered events, which have exhausted their attempts.
    """
    async with options.open_app() as app:
        page = await app.outbox.events(receiver, given_up=given_up, limit=options.limit, cursor=options.cursor)
    headings = ["ID", "RECEIVER", "TYPE", "INSTANCE", "ATTEMPTS", "NEXT", "ERROR"]
    print_page(page, options.json, headings, _format_event_row, "No undelivered events.")


def _format_event_row(event: UndeliveredEvent) -> list[str]:
    due = "dead-lettered" if event.due_ms is None else format_time(event.due_ms)
    return [event.id, event.receiver, event.type, event.instance_id, str(event.attempts), due, event.error or ""]


async def resend_events(receiver: str | None = None, /, *, id: str | None = None, options: Options = Options()) -> None:
    """Schedule failed outbox events for redelivery, and enable a receiver that answered 410.

    Args:
        receiver: Only the events for this receiver.
        id: Only this event.
    """
    async with options.open_app() as app:
        count = await app.outbox.resend(receiver, id=id)
    print_result(options.json, {"resent": count}, f"Events rescheduled: {count:,}")


async def discard_events(receiver: str, /, *, id: str | None = None, options: Options = Options()) -> None:
    """Delete a receiver's dead-lettered events.

    Args:
        receiver: The name of the receiver.
        id: Only this event.
    """
    async with options.open_app() as app:
        count = await app.outbox.discard(receiver, id=id)
    print_result(options.json, {"discarded": count}, f"Events discarded: {count:,}")


async def list_receivers(*, options: Options = Options()) -> None:
    """List the registered outbox receivers."""
    async with options.open_app() as app:
        statuses = await app.outbox.receivers()
    if options.json:
        write_json(statuses)
    else:
        headings = ["NAME", "KIND", "WAITING", "DEAD-LETTERED", "LAST CONFIGURED", "TYPES"]
        print_page(Page(statuses), False, headings, _format_receiver_row, "No receivers.")


def _format_receiver_row(receiver: ReceiverStatus) -> list[str]:
    configured = "" if receiver.seen_ms is None else format_time(receiver.seen_ms)
    kind = f"{receiver.kind} (disabled)" if receiver.disabled else receiver.kind or ""
    return [receiver.name, kind, str(receiver.waiting), str(receiver.given_up), configured, " ".join(receiver.types)]


async def unregister_receiver(
    receiver: str, /, *, type: str | None = None, discard: bool = False, options: Options = Options()
) -> None:
    """Unregister a receiver that is no longer configured, so that no more events are stored for it.

    Args:
        receiver: The name of the receiver.
        type: Unregister only this event type.
        discard: Delete its undelivered events. This is required if it has any.
    """
    async with options.open_app() as app:
        count = await app.outbox.forget(receiver, type=type, discard=discard)
    print_result(options.json, {"discarded": count}, f"Unregistered. Events discarded: {count:,}")


async def print_secrets(
    receiver: str | None = None, /, *, inbound: bool = False, new: bool = False, options: Options = Options()
) -> None:
    """Print the secrets that sign a receiver's events, one per line.

    Args:
        receiver: The name of the receiver, if there are several.
        inbound: Print the secrets of inbound webhooks instead.
        new: Print a new secret to configure, and change nothing.
    """
    if new:
        secrets = [OutboxSigner.new_secret()]
    else:
        async with options.open_app() as app:
            secrets = await app.outbox.secrets(receiver, inbound=inbound)
        if not (options.app or (app.settings.inbound_signer if inbound else app.settings.signer)):
            variable = INBOUND_SECRET_VARIABLE if inbound else SECRET_VARIABLE
            print_error(f"This is the database's secret. A process with ${variable} or its own signer does not use it.")
    print_result(options.json, {"secrets": secrets}, *secrets)
