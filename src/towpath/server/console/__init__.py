"""The web console. Its pages are rendered on the server, and work without JavaScript."""

from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from litestar import Response, Router
from litestar.datastructures import CacheControlHeader
from litestar.di import Provide
from litestar.exceptions import HTTPException, NotFoundException
from litestar.plugins.jinja import JinjaTemplateEngine
from litestar.static_files import create_static_files_router
from litestar.template import TemplateConfig

from towpath._util.errors import TowpathError
from towpath._util.text import sanitize_text
from towpath._util.time import format_instant
from towpath._util.values import encode_json
from towpath.presentation.timeline import format_candidates
from towpath.server.console.context import RequestContext, render_error_page
from towpath.server.console.pages import DefinitionPages, InboxPages, InstancePages, StuckPages
from towpath.server.problems import build_problem_response
from towpath.server.requests import ServerRequest

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MS_PER_UNIT = {"d": 86_400_000, "h": 3_600_000, "min": 60_000}
_MAX_SINGLE_LINE_JSON_BYTES = 80


def create_console_routers() -> list[Router]:
    pages = Router(
        "/",
        route_handlers=[DefinitionPages, InstancePages, InboxPages, StuckPages],
        dependencies={"context": Provide(RequestContext, sync_to_thread=False)},
        exception_handlers={TowpathError: render_error_page},
        request_class=ServerRequest,
    )
    static_files = create_static_files_router(
        "/static",
        [_STATIC_DIRECTORY],
        # Pages link to these files with a digest of their content, so they never need revalidation.
        cache_control=CacheControlHeader(private=True, max_age=365 * 86_400, immutable=True),
        exception_handlers={HTTPException: _build_not_found_response},
    )
    return [pages, static_files]


def create_template_config() -> TemplateConfig[JinjaTemplateEngine]:
    static_content = b"".join(path.read_bytes() for path in sorted(_STATIC_DIRECTORY.iterdir()))
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["static_version"] = blake2b(static_content, digest_size=6).hexdigest()
    environment.globals["format_candidates"] = partial(format_candidates, max_group_count=10)
    # Each filter returns plain text, which the template then escapes.
    environment.filters.update(
        number="{:,}".format,
        instant=format_instant,
        duration=_format_duration,
        json=_format_json,
        shorten=sanitize_text,
    )
    return TemplateConfig(instance=JinjaTemplateEngine.from_environment(environment))


def _build_not_found_response(request: object, _error: Exception) -> Response[bytes]:
    """Litestar reports an invalid file name, such as one that is too long, as a server error with the file's path."""
    return build_problem_response(request, NotFoundException())


def _format_duration(ms: int) -> str:
    """Format `ms` in the largest unit that gives a value of at least 2."""
    return next((f"{ms // size:,} {unit}" for unit, size in _MS_PER_UNIT.items() if ms >= 2 * size), f"{ms // 1000} s")


def _format_json(value: Any, max_chars: int, indent: int) -> str:
    encoded = encode_json(value)
    if len(encoded) > 4 * max_chars:
        return f"{encoded[:max_chars].decode(errors='ignore')} [... {len(encoded):,} bytes in all]"
    formatted = msgspec.json.format(encoded, indent=indent if len(encoded) > _MAX_SINGLE_LINE_JSON_BYTES else 0)
    return sanitize_text(formatted.decode(), max_chars)
