"""The routes."""

import hmac
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import fastapi
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Route

from jaxgen._openai import responses
from jaxgen._openai.fields import is_taken
from jaxgen._openai.request import PATHS
from jaxgen._openai.values import RequestError
from jaxgen._protocols.model import Model
from jaxgen.server._http import Exchange, JsonResponse, error_response
from jaxgen.server._metrics import metrics_response
from jaxgen.server._service import RESPONSES, Service
from jaxgen.text import Pipeline
from jaxgen.text._call import BATCH_SIZE
from jaxgen.text._rules import string_list
from jaxgen.transforms import Transform


def create_app(
    pipe: Pipeline,
    *,
    name: str | None = None,
    api_key: str | None = None,
    batch_size: int = BATCH_SIZE,
    cache_tokens: int | None = None,
    max_queue: int = 1024,
    allowed_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = ("*",),
    fields: Mapping[str, Callable[..., Any]] | None = None,
    models: Mapping[str, Model] | None = None,
    warm_up: bool = False,
    **arguments: Any,
) -> fastapi.FastAPI:
    """Makes an app that serves a pipeline. Its engine runs for the app's lifespan, and is `app.state.engine`.

    Args:
        pipe: What to serve.
        name: The `model` that clients ask for; by default, the name that the tokenizer was loaded by.
        api_key: If given, clients must send it as a bearer token.
        batch_size: As for `Pipeline.engine`.
        cache_tokens: As for `Pipeline.engine`.
        max_queue: The most results that may be running or waiting. A request beyond that gets the status 429.
        allowed_origins: The web pages that may call it from a browser, such as `"http://localhost:3000"`, or `"*"`.
            With no `api_key`, a request from any other gets the status 403.
        allowed_hosts: The names that a request's `Host` may have, such as `"localhost"` or `"*.example.org"`.
        fields: Further fields of a request. Each has a function that makes a transform of its value, `make(value)`, or
            `make(**value)` for an object. A value is a number, or lists or objects of numbers. Any other gets the
            status 400, and so does a `ValueError` or a `TypeError` from the function.
        models: Further models by name, which run in the same batch: the pipeline's own with LoRA factors, or under
            `intervene`.
        warm_up: Compile for plain greedy and sampled requests before serving any.
        **arguments: Those of a pipeline's call, for every request. A request's own fields override them, and the
            transforms that it brings run before `transform`.

    Example:
        ```python
        from jaxgen.server import create_app

        app = create_app(pipe, name="no-repeats", transform=tx.no_repeat_ngram(2))
        ```
    """
    if not isinstance(pipe, Pipeline):
        raise TypeError(f"pipe must be a jaxgen.Pipeline, got {type(pipe).__name__}")
    if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
        raise ValueError("api_key must be a string that is not empty; leave it out to ask for no key")
    origins, hosts = _names("allowed_origins", allowed_origins), _names("allowed_hosts", allowed_hosts)
    name = name or pipe.tokenizer.name_or_path or "jaxgen"
    served, makers = _served(name, models or {}), _makers(fields or {})
    service = Service(pipe, served, makers, arguments, batch_size, cache_tokens, max_queue, warm_up)
    cards = {id: {"id": id, "object": "model", "created": int(time.time()), "owned_by": "jaxgen"} for id in served}

    async def authorize(request: fastapi.Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")
        # A browser sends a page's plain POST without asking the server first, so CORS alone would not stop the work.
        if not api_key and "*" not in origins and (origin := request.headers.get("origin")) not in (None, *origins):
            message = f"the web page {origin!r:.100} may not use this server; name it in --allowed-origins"
            raise RequestError(message, status=403, code="origin_not_allowed")

    async def on_error(request: fastapi.Request, error: Exception) -> fastapi.Response:
        if isinstance(error, HTTPException) and error.status_code == 404:
            known = ", ".join(route.path_format for route in app.routes if isinstance(route, Route))
            error = RequestError(f"{request.url.path!r:.100} is not found; the paths are {known}", status=404)
        return error_response(error)

    # FastAPI's own pages of documentation are off, since they load scripts from other hosts.
    app = fastapi.FastAPI(
        lifespan=service.running,
        openapi_url=None,
        exception_handlers={RequestError: on_error, HTTPException: on_error},
    )
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)
    app.state.service, guarded = service, [fastapi.Depends(authorize)]

    @app.get("/health")
    async def health() -> fastapi.Response:
        service.require_running()
        return JsonResponse({"status": "ok", "pending": service.pending})

    @app.get("/v1/models", dependencies=guarded)
    async def all_models() -> fastapi.Response:
        return JsonResponse({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{model:path}", dependencies=guarded)
    async def one_model(model: str) -> fastapi.Response:
        service.require_model(model)
        return JsonResponse(cards[model])

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> fastapi.Response:
        service.require_running()
        return metrics_response(app.state.engine.stats())

    for path in (*PATHS, RESPONSES):
        app.post(path, dependencies=guarded)(_endpoint(service, path))
    return app


def _served(name: str, models: Mapping[str, Model]) -> dict[str, Model | None]:
    for other, model in models.items():
        if not (isinstance(other, str) and other and other != name and isinstance(model, Model)):
            raise ValueError(f"models must map names other than {name!r} to models, and it has {other!r}")
    return {name: None, **models}


def _makers(fields: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    for name, make in fields.items():
        if not isinstance(name, str) or is_taken(name) or name in responses.FIELDS:
            raise ValueError(f"fields cannot have {name!r}: it needs a name that requests do not have already")
        if not callable(make) or isinstance(make, Transform):
            raise TypeError(f"fields[{name!r}] must be a function that makes a transform, got {make!r:.60}")
    return dict(fields)


def _names(argument: str, names: Sequence[str]) -> list[str]:
    listed = [name.rstrip("/") for name in string_list(argument, names)]
    if odd := [name for name in listed if name != "*" and "*" in name.removeprefix("*.")]:
        raise ValueError(f"{argument} holds {odd[0]!r}; a * can only stand alone, or for the start of a host's name")
    return listed


def _endpoint(service: Service, path: str) -> Any:
    async def complete() -> fastapi.Response:
        return Exchange(lambda body: service.replies(path, body), service.stopped)

    return complete
