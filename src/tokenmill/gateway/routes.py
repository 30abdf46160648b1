"""Every route, and the handlers of those that the gateway answers itself."""

import contextlib
import enum
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.gateway import ollama, stored_responses, videos
from tokenmill.gateway.app_state import AppState
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.forward import forward
from tokenmill.gateway.identity.authenticator import COOKIE
from tokenmill.gateway.identity.login import CALLBACK, Login
from tokenmill.gateway.observe.metrics import PAGE_SERIES
from tokenmill.gateway.parsed_request import PATHS
from tokenmill.gateway.routing.table import Route
from tokenmill.net import client, page
from tokenmill.protocol.cards import model_card, model_list
from tokenmill.protocol.ollama.models import BLOBS, CHANGING_ROUTES
from tokenmill.protocol.ollama.requests import PATHS as OLLAMA_PATHS
from tokenmill.protocol.request import REPLY_PREFIXES
from tokenmill.settings.tasks import ALIASES, CLASSIFY, VIDEOS
from tokenmill.telemetry.engine_names import GATEWAY
from tokenmill.telemetry.engines import Scrape, parse_samples
from tokenmill.telemetry.serving import CONTENT_TYPE
from tokenmill.version import __version__

Handler = Callable[[AppState, GatewayCall], Awaitable[web.StreamResponse]]
KINDS = {path: kind for kind, path in PATHS.items()}
KINDS |= {alias: KINDS[path] for alias, path in ALIASES.items()}
_MODEL_PATH = "/v1/models/"
_REQUEST_PATH = "/v1/requests/"
_TIMEOUT_SECONDS = 10


class Access(enum.Enum):
    OPEN = enum.auto()
    METRICS = enum.auto()
    CALLERS = enum.auto()


async def health(state: AppState, call: GatewayCall) -> web.Response:
    """Healthy while it can answer for any model. Which replicas are down is for /metrics to say."""
    if state.open_requests.is_draining:
        status = "draining"
    elif state.is_ready:
        status = "ready"
    else:
        status = "loading"
    # One that holds requests must go on getting them, or nothing would wake its replicas.
    holds = any(pool.hold for pool in state.table.pools.values())
    if status == "ready" and not holds and not any(each.is_healthy for each in state.members.replicas):
        status = "no_replica"
    if status == "ready" and not await state.authenticator.can_identify():
        status = "store_unavailable"
    return call.json({"status": status}, 200 if status == "ready" else 503)


async def metrics(state: AppState, call: GatewayCall) -> web.Response:
    return call.response(state.metrics.render(), content_type=CONTENT_TYPE)


def _card(state: AppState, name: str, route: Route) -> dict[str, Any]:
    return model_card(
        name,
        state.created,
        route.context,
        GATEWAY,
        route.task,
        simulated=route.simulated,
        random_weights=route.has_random_weights,
    )


async def models(state: AppState, call: GatewayCall) -> web.Response:
    return call.json(model_list([_card(state, *each) for each in state.table.visible(call.caller).items()]))


async def model(state: AppState, call: GatewayCall) -> web.Response:
    name = call.request.path.removeprefix(_MODEL_PATH)
    route = state.table.find(name, call.caller)
    call.headers["X-Tokenmill-Model"] = route.header
    return call.json(_card(state, name, route))


async def request(state: AppState, call: GatewayCall) -> web.Response:
    given = call.request.path.removeprefix(_REQUEST_PATH)
    for prefix in REPLY_PREFIXES:
        found = state.recent.get((call.caller.name, given.removeprefix(prefix)))
        if found:
            replica, own = found
            try:
                status, body = await replica.origin.fetch(replica.request(_REQUEST_PATH + own), _TIMEOUT_SECONDS)
            except OSError as error:
                raise UnavailableError(
                    f"{replica.name} served it, but {client.describe_os_error(error)}.", "no_replica"
                ) from None
            if status == 200:
                return call.response(body)
    reason = f"No recent request of yours that ended on a Tokenmill replica has the id {given[:200]!r}."
    raise InvalidRequestError(reason, code="request_not_found")


async def server_info(state: AppState, call: GatewayCall) -> web.Response:
    return call.json({"engine": GATEWAY, "version": __version__})


async def version(state: AppState, call: GatewayCall) -> web.Response:
    return call.json({"version": __version__})


async def load(state: AppState, call: GatewayCall) -> web.Response:
    """The requests at the replicas of the models that the caller may use."""
    replicas = {replica for route in state.table.visible(call.caller).values() for replica in route.replicas}
    return call.json({"server_load": sum(replica.in_flight for replica in replicas)})


async def whoami(state: AppState, call: GatewayCall) -> web.Response:
    return call.json({"caller": call.caller.name, "tenant": call.caller.tenant, "models": call.caller.models or None})


async def auth_options(state: AppState, call: GatewayCall) -> web.Response:
    issuer = state.authenticator.issuer
    has_login = bool(issuer and issuer.settings.client_id)
    required = await state.authenticator.needs_credential(call.request)
    return call.json({"required": required, "login": has_login, "callers": True})


async def login(state: AppState, call: GatewayCall) -> web.Response:
    return await Login(state.authenticator.issuer, state.threads).begin()


async def callback(state: AppState, call: GatewayCall) -> web.Response:
    return await Login(state.authenticator.issuer, state.threads).finish(call.request)


async def logout(state: AppState, call: GatewayCall) -> web.Response:
    with contextlib.suppress(InvalidRequestError):
        await state.authenticator.end_login(call.request.cookies.get(COOKIE, ""))
    response = call.json({})
    response.del_cookie(COOKIE)
    return response


async def page_file(state: AppState, call: GatewayCall) -> web.Response:
    call.headers |= page.HEADERS
    body, kind = page.reply_to(call.request)
    return call.response(body, content_type=kind)


async def page_stats(state: AppState, call: GatewayCall) -> web.Response:
    return call.json(page.stats(Scrape(parse_samples(state.metrics.render().decode()), PAGE_SERIES)))


async def _not_found(state: AppState, call: GatewayCall) -> web.Response:
    listed = ", ".join(path for path in _ROUTES if path.startswith("/v1") or path in (CLASSIFY, "/health", "/metrics"))
    raise InvalidRequestError(f"There is no such route. This gateway has {listed}.", code="route_not_found")


def method_of(path: str) -> str:
    """For a route that goes to a backend."""
    return "GET" if path == PATHS["tokenizer_info"] else "POST"


_ROUTES: dict[str, tuple[str | None, Access, Handler]] = {
    **{path: (method_of(path), Access.CALLERS, partial(forward, kind)) for path, kind in KINDS.items()},
    "/v1/models": ("GET", Access.CALLERS, models),
    **{path: ("POST", Access.CALLERS, partial(ollama.answer, route)) for path, route in OLLAMA_PATHS.items()},
    "/api/version": ("GET", Access.CALLERS, ollama.version),
    "/api/tags": ("GET", Access.CALLERS, ollama.tags),
    "/api/ps": ("GET", Access.CALLERS, ollama.running),
    "/api/show": ("POST", Access.CALLERS, ollama.show),
    "/api/pull": ("POST", Access.CALLERS, ollama.pull),
    **{path: (method, Access.CALLERS, ollama.refuse) for path, method in CHANGING_ROUTES.items()},
    "/server_info": ("GET", Access.CALLERS, server_info),
    "/health": ("GET", Access.OPEN, health),
    "/ping": ("GET", Access.CALLERS, health),
    "/version": ("GET", Access.CALLERS, version),
    "/load": ("GET", Access.CALLERS, load),
    "/metrics": ("GET", Access.METRICS, metrics),
    "/auth": ("GET", Access.OPEN, auth_options),
    "/auth/me": ("GET", Access.CALLERS, whoami),
    "/auth/login": ("GET", Access.OPEN, login),
    CALLBACK: ("GET", Access.OPEN, callback),
    "/auth/logout": ("POST", Access.OPEN, logout),
    page.STATS: ("GET", Access.METRICS, page_stats),
    **dict.fromkeys(page.FILES, ("GET", Access.OPEN, page_file)),
}


def find_route(path: str, method: str) -> tuple[str | None, Access, Handler]:
    """First the method that it takes."""
    if path == VIDEOS and method in ("GET", "HEAD"):
        return "GET", Access.CALLERS, videos.jobs
    if path.startswith(f"{VIDEOS}/"):
        if method == "DELETE":
            return "DELETE", Access.CALLERS, videos.job
        return "GET", Access.CALLERS, videos.job
    if path == "/ping" and method == "POST":
        return "POST", Access.CALLERS, health
    found = _ROUTES.get(path)
    if found:
        return found
    if path.startswith(stored_responses.PATH) and path.count("/") == 3 and method != "POST":
        if method == "DELETE":
            return "DELETE", Access.CALLERS, stored_responses.delete
        return "GET", Access.CALLERS, stored_responses.retrieve
    if path.startswith(BLOBS):
        return "POST" if method == "POST" else "GET", Access.CALLERS, ollama.refuse
    if path.startswith(_MODEL_PATH):
        return "GET", Access.CALLERS, model
    if path.startswith(_REQUEST_PATH):
        return "GET", Access.CALLERS, request
    return None, Access.CALLERS, _not_found
