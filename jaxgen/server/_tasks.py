"""Makes the prompts of a request into jobs of the engine, or refuses them all."""

from collections.abc import Iterable
from typing import Any

from jaxgen._openai.request import ApiRequest
from jaxgen._openai.values import RequestError
from jaxgen._protocols.model import Model
from jaxgen.text import Engine, Pipeline, PromptError
from jaxgen.text._answer import Answer
from jaxgen.text._call import Task
from jaxgen.text._messages.template import CALLS
from jaxgen.text._settings import overridden

_COMPLETION_TOKENS, _CHAT_TOKENS = 16, 4096
_FOR_CHATS = ("tools", "tool_choice", "chat_template_kwargs", "thinking_budget", "parallel_tool_calls", "strict_only")


def check_defaults(pipe: Pipeline, arguments: dict[str, Any]) -> None:
    """So that a bad argument fails when the app is made, and is not blamed on every client."""
    for name in ("include_prompt", "model", "num_return_sequences", "progress"):
        if name in arguments:
            raise TypeError(f"{name} is no setting of a server")
    pipe([], **arguments | ApiRequest(False, [], {}).settings(pipe, arguments))


def warm_up(pipe: Pipeline, engine: Engine, arguments: dict[str, Any], variants: Iterable[Model]) -> None:
    """Compiles for requests that set nothing but their length, and for those with a temperature of 0."""
    context = pipe.model.max_positions or pipe.model.trained_positions or _CHAT_TOKENS
    budget = min(_CHAT_TOKENS, context // 2, (engine.stats().cache_tokens or context) // 2)
    for variant in (None, *variants):
        for fields in ({}, {"temperature": 0.0}):
            settings = ApiRequest(False, [], {"max_tokens": budget, **fields}).settings(pipe, arguments)
            engine.warm_up(**overridden(arguments, settings), model=variant)


def answers_to(request: ApiRequest, pipe: Pipeline, engine: Engine, arguments: dict[str, Any]) -> list[Answer]:
    """As in a pipeline's call, prompt i draws from the seed's i-th key."""
    key = "messages" if request.is_chat else "prompt"
    if pipe.model.is_encoder_decoder and (name := request.echoing_field):
        raise RequestError(f"{name} is for decoders, and this model is an encoder-decoder", name)
    arguments = {name: value for name, value in arguments.items() if request.is_chat or name not in _FOR_CHATS}
    try:
        own = overridden(arguments, request.settings(pipe, arguments)) | request.seed
        budget = _CHAT_TOKENS if request.is_chat else _COMPLETION_TOKENS
        answers = engine.prepare(request.prompts, streams=request.streams, default_budget=budget, **own)
        for answer in answers:
            _require_known_calls(answer.task)
        return answers
    except RequestError:
        raise
    except PromptError as error:
        place = f"prompt[{error.index}]" if len(request.prompts) > 1 else key
        code = "context_length_exceeded" if error.is_too_long else None
        raise RequestError(f"{place}: {error.reason}", key, code=code) from error
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(str(error)) from error


def _require_known_calls(task: Task) -> None:
    """A call in an unknown syntax would come back as text, and the client would take that for the answer."""
    if task.reading is not None and task.reading.schemas and CALLS not in task.reading.template.fields:
        message = "tools are not supported, since jaxgen does not know how this model writes a call"
        raise RequestError(message, "tools", code="unsupported_parameter")
