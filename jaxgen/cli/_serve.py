"""`jaxgen serve`."""

import argparse
import importlib.util
import ipaddress
import os
import socket

from jaxgen.cli._flags import UsageError
from jaxgen.cli._generate import generation_arguments
from jaxgen.cli._interrupt import exit_on_interrupt
from jaxgen.cli._loading import given, load_draft, load_pipeline
from jaxgen.cli._output import complain

_PASSED_ON = (
    "batch_size",
    "cache_tokens",
    "max_queue",
    "allowed_origins",
    "allowed_hosts",
    "src_lang",
    "tgt_lang",
    "warm_up",
)


def serve(args: argparse.Namespace) -> None:
    if args.num_return_sequences is not None:
        raise UsageError("each request has its own n, so a server takes no --num-return-sequences")
    api_key = os.environ.get("JAXGEN_API_KEY") if args.api_key is None else args.api_key
    if api_key is not None and not api_key.strip():
        raise UsageError("the key of --api-key or JAXGEN_API_KEY is empty")
    if missing := [
        name for name in ("fastapi", "prometheus_client", "uvicorn") if importlib.util.find_spec(name) is None
    ]:
        raise ImportError(f"the server needs {missing[0]}: pip install '.[serve]' in jaxgen's folder")
    arguments = generation_arguments(args) | given(args, *_PASSED_ON)
    adapters = _named_adapters(args.lora or [])

    # The port is taken first, so that a mistake in it does not wait for the model to load.
    with _bind(args.host, args.port, listens=not args.warm_up) as listener:
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        if api_key is None and ipaddress.ip_address(host).is_loopback:
            # A web page can point a name of its own at this address.
            arguments["allowed_hosts"] = [address, args.host, "localhost", *arguments.get("allowed_hosts", ())]
        elif api_key is None:
            complain("warning", f"whoever can reach {host} can use the model; pass --api-key to ask for a key")
        with exit_on_interrupt():
            pipe, name = load_pipeline(args), args.served_model_name or args.model
            if args.draft_model is not None:
                arguments["draft"] = load_draft(args)
            from jaxgen.models import load_adapter
            from jaxgen.server import _process, create_app

            arguments["models"] = {
                own: load_adapter(pipe.model, path, cache_dir=args.cache_dir) for own, path in adapters.items()
            }
            app = create_app(pipe, name=name, api_key=api_key, **arguments)
        url = f"http://{address}:{port}/v1"
        _process.run(app, listener, lambda: complain("serving", f"{name} at {url}"))


def _named_adapters(flags: list[str]) -> dict[str, str]:
    adapters = {}
    for name, _, path in (flag.partition("=") for flag in flags):
        if not (name and path) or name in adapters:
            raise UsageError(f"each --lora must be NAME=ADAPTER, with a name of its own; got {name!r}")
        adapters[name] = path
    return adapters


def _bind(host: str, port: int, *, listens: bool) -> socket.socket:
    """Without `listens`, connections are refused until the server has started."""
    if not host:  # To a socket, that means every address.
        raise UsageError("--host is empty")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind((host, port))
        if listens:
            listener.listen(2048)
    except (OSError, OverflowError) as error:
        listener.close()
        raise ValueError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit it. asyncio sets it only on sockets that it has made, and a stream's events are small.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
