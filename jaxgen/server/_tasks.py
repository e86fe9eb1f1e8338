"""Makes the prompts of a request into jobs of the engine, or refuses them all."""

import dataclasses
from typing import Any

import numpy as np

from jaxgen._core.errors import TooLongError
from jaxgen._openai.request import Request, configured
from jaxgen._openai.values import RequestError
from jaxgen.config._fields import LENGTHS
from jaxgen.text import Engine, Pipeline, PromptError
from jaxgen.text._answer import Answer
from jaxgen.text._call import Task, overridden
from jaxgen.text._messages.template import CALLS

_COMPLETION_TOKENS, _CHAT_TOKENS = 16, 4096
_FOR_CHATS = ("tools", "tool_choice", "chat_template_kwargs", "thinking_budget", "parallel_tool_calls", "strict_only")


def check_defaults(pipe: Pipeline, arguments: dict[str, Any]) -> None:
    """So that a bad argument fails when the app is made, and is not blamed on every client."""
    for name in ("include_prompt", "num_return_sequences", "progress"):
        if name in arguments:
            raise TypeError(f"{name} is no setting of a server")
    pipe._call(None, arguments | Request(False, [], {}).settings(pipe, arguments))


def answers_to(request: Request, pipe: Pipeline, engine: Engine, arguments: dict[str, Any]) -> list[Answer]:
    """As in a pipeline's call, prompt i draws from the seed's i-th key."""
    key = "messages" if request.is_chat else "prompt"
    if pipe.model.is_encoder_decoder and (name := request.echoing_field):
        raise RequestError(f"{name} is for decoders, and this model is an encoder-decoder", name)
    arguments = {name: value for name, value in arguments.items() if request.is_chat or name not in _FOR_CHATS}
    try:
        settings = request.settings(pipe, arguments)
        has_length = "max_new_tokens" in settings or configured(pipe, arguments).keys() & set(LENGTHS)
        call = engine._call(overridden(arguments, settings) | request.seed)
        model, room = pipe.model, engine.stats().cache_tokens
        most = (None if model.is_encoder_decoder else model.trained_positions) or room
        tasks = [call.task(index, prompt, most) for index, prompt in enumerate(request.prompts)]
        for task in tasks:
            _require_known_calls(task)
        tasks = [_within_context(task if has_length else _with_budget(task, request), key) for task in tasks]
        return [engine._answer(task, streams=request.streams) for task in tasks]
    except RequestError:
        raise
    except PromptError as error:
        place = f"prompt[{error.index}]" if len(request.prompts) > 1 else key
        code = "context_length_exceeded" if isinstance(error.__cause__, TooLongError) else None
        raise RequestError(f"{place}: {error.reason}", key, code=code) from error
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(str(error)) from error


def _require_known_calls(task: Task) -> None:
    """A call in an unknown syntax would come back as text, and the client would take that for the answer."""
    if task.reading is not None and task.reading.schemas and CALLS not in task.reading.template.fields:
        message = "tools are not supported, since jaxgen does not know how this model writes a call"
        raise RequestError(message, "tools", code="unsupported_parameter")


def _with_budget(task: Task, request: Request) -> Task:
    """Like a checkpoint's own length, the default is cut to what fits."""
    budget = _CHAT_TOKENS if request.is_chat else _COMPLETION_TOKENS
    return dataclasses.replace(task, plan=task.plan.with_limits(max_new_tokens=budget, is_checkpoints=True))


def _within_context(task: Task, key: str) -> Task:
    """A pipeline warns past a model's trained length and goes on. A client would never see that warning."""
    model, limits, length = task.call.model, task.plan.limits, len(task.ids)
    if model.is_encoder_decoder or (context := model.max_positions or model.trained_positions) is None:
        return task
    if limits.is_checkpoints and length < context:
        plan = task.plan.with_limits(max_length=min(limits.max_length or context, context))
        return dataclasses.replace(task, plan=plan)
    if length + (budget := limits.budgets(np.array([length])).item()) > context:
        message = (
            f"the model's maximum context length is {context} tokens; this has {length} and asks for {budget} more"
        )
        raise RequestError(message, key, code="context_length_exceeded")
    return task
