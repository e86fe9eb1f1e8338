"""The routes."""

import hmac
import time
from collections.abc import Sequence
from typing import Any

import fastapi
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from jaxgen._openai.request import PATHS
from jaxgen._openai.values import RequestError
from jaxgen.server._http import Exchange, JsonResponse, error_response
from jaxgen.server._service import Service
from jaxgen.text import Pipeline
from jaxgen.text._call import BATCH_SIZE
from jaxgen.text._rules import string_list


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
        **arguments: Those of a pipeline's call, for every request. A request's own fields override them, and its
            penalties and biases run before `transform`.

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
    service = Service(pipe, name, arguments, batch_size, cache_tokens, max_queue)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jaxgen"}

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

    async def on_error(_: fastapi.Request, error: Exception) -> fastapi.Response:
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
    async def models() -> fastapi.Response:
        return JsonResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}", dependencies=guarded)
    async def one_model(model: str) -> fastapi.Response:
        service.require_model(model)
        return JsonResponse(card)

    for path, is_chat in PATHS.items():
        app.post(path, dependencies=guarded)(_endpoint(service, is_chat))
    return app


def _names(argument: str, names: Sequence[str]) -> list[str]:
    listed = [name.rstrip("/") for name in string_list(argument, names)]
    if odd := [name for name in listed if name != "*" and "*" in name.removeprefix("*.")]:
        raise ValueError(f"{argument} holds {odd[0]!r}; a * can only stand alone, or for the start of a host's name")
    return listed


def _endpoint(service: Service, is_chat: bool) -> Any:
    async def complete() -> fastapi.Response:
        return Exchange(lambda body: service.replies(body, is_chat), service.stopped)

    return complete
