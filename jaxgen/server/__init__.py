"""An HTTP server with OpenAI's protocol, over a pipeline's engine. It needs the `serve` extra."""

try:
    from jaxgen.server._app import create_app
except ModuleNotFoundError as error:
    raise ImportError(f"the server needs {error.name}: pip install '.[serve]' in jaxgen's folder") from error

__all__ = ["create_app"]
