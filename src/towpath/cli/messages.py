"""Commands that deliver external events: messages, signals, and the callbacks of WAIT nodes."""

from typing import Annotated

from cyclopts import Parameter

from towpath._util.errors import InvalidValue
from towpath.cli.apps import open_app
from towpath.cli.options import (
    Options,
    PageOptions,
    Payload,
    parse_seconds,
    read_value,
)
from towpath.cli.output import format_time, format_value, print_page, print_result
from towpath.cli.report import format_status
from towpath.services.messaging.router import SendOutcome, Sent
from towpath.storage.listings import KeptMessage

MessageID = Annotated[
    str | None, Parameter(help="An idempotency ID. A duplicate exits with 1, a different message with 3.")
]


async def send_message(
    name: str,
    /,
    *,
    key: str | None = None,
    instance: str | None = None,
    payload: Payload = None,
    id: MessageID = None,
    ttl: str | None = None,
    options: Options = Options(),
) -> None:
    """Send a message, and print the outcome.

    Args:
        name: The name of the message.
        key: The correlation key.
        instance: Send it to this instance only, regardless of correlation keys.
        ttl: How long to buffer it if no subscription matches; 0 rejects it instead. Default: one day, and with --key,
            for as long as an instance that started by then needs it.
    """
    if instance is not None and (key is not None or ttl is not None):
        raise InvalidValue("--instance takes no --key or --ttl: the message is buffered until the instance ends")
    ttl_s = None if ttl is None else parse_seconds(ttl, "--ttl")
    app = options.load_app()
    value = read_value(payload, "--payload", app)
    async with open_app(app):
        if instance is None:
            sent = await app.send(name, key=key, payload=value, id=id, ttl=ttl_s)
        else:
            sent = await app.run(instance).send(name, value, id=id)
    print_result(options.json, sent, _format_outcome(sent))


async def send_signal(name: str, /, *, payload: Payload = None, options: Options = Options()) -> None:
    """Broadcast a signal to all open subscriptions and SIGNAL start events.

    Args:
        name: The name of the signal.
    """
    app = options.load_app()
    value = read_value(payload, "--payload", app)
    async with open_app(app):
        started_ids = await app.signal(name, value)
    lines = ["sent; a worker delivers it to the subscribed instances", *(f"started {id}" for id in started_ids)]
    print_result(options.json, {"startedIDs": started_ids}, *lines)


async def list_messages(*, expired: bool = False, options: PageOptions = PageOptions()) -> None:
    """List the buffered messages, which matched no subscription, newest first.

    Args:
        expired: List the expired messages instead.
    """
    async with options.open_app() as app:
        page = await app.kept_messages(expired=expired, limit=options.limit, cursor=options.cursor)
    headings = ["NAME", "KEY", "SENT", "EXPIRED" if expired else "EXPIRES", "PAYLOAD"]
    print_page(
        page, options.json, headings, _format_message_row, f"No {'expired' if expired else 'buffered'} messages."
    )


async def resolve_wait(
    token: str, /, *, payload: Payload = None, id: MessageID = None, expire: bool = False, options: Options = Options()
) -> None:
    """Resolve a WAIT, as its callback would.

    Args:
        token: The callback token of the WAIT, as `show` prints it.
        expire: Apply the WAIT's onTimeout now, instead of resolving it.
    """
    if expire and (payload is not None or id is not None):
        raise InvalidValue("--expire takes no --payload or --id")
    app = options.load_app()
    value = read_value(payload, "--payload", app)
    async with open_app(app):
        run = await (app.expire_external_wait(token) if expire else app.resume_from_external(token, value, id=id))
        instance = await run.instance()
    for waiting in instance.waiting:
        if waiting.wait and waiting.wait.key == token:
            raise InvalidValue(f"{waiting.position_node_id!r} has no onTimeout, so it still waits")
    print_result(options.json, instance, format_status(instance))


def _format_outcome(sent: Sent) -> str:
    ids = ", ".join(sent.instance_ids)
    if sent.outcome is SendOutcome.KEPT:
        return f"buffered until {ids or 'an instance'} subscribes to it"
    return f"delivered to {ids}" if sent.outcome is SendOutcome.DELIVERED else f"{sent.outcome} {ids}".rstrip()


def _format_message_row(message: KeptMessage) -> list[str]:
    times = format_time(message.accepted_ms), format_time(message.expires_ms)
    payload = "" if message.payload is None else format_value(message.payload, 80)
    return [message.name, message.key or "", *times, payload]
