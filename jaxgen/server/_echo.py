"""What a response says about a prompt: its ids, and if asked its text and its log-probabilities."""

import dataclasses
from collections.abc import Sequence

from jaxgen._openai.request import ApiRequest
from jaxgen._openai.values import RequestError
from jaxgen.text import Pipeline, ScoredText
from jaxgen.text._call import Task
from jaxgen.text._tokens.detokenize import token_texts


@dataclasses.dataclass(frozen=True)
class Echo:
    """One prompt.

    Attributes:
        first_text: The first token's part of `text`.
        rest: The other tokens with their scores, if there are any and those were asked for.
    """

    ids: list[int]
    text: str = ""
    first_text: str = ""
    rest: ScoredText | None = None


def echoes(request: ApiRequest, tasks: Sequence[Task], pipe: Pipeline) -> list[Echo]:
    scored: dict[int, ScoredText] = {}
    if (top := request.prompt_top_logprobs) is not None and (long := [task for task in tasks if len(task.ids) > 1]):
        if any(task.images for task in tasks):
            raise RequestError("prompt_logprobs does not work with images", "prompt_logprobs")
        pipe = Pipeline(tasks[0].call.variant or tasks[0].call.model, pipe.tokenizer)  # Its weights may be new.
        results = pipe.score([task.ids for task in long], top_logprobs=max(top, 1), batch_size=len(long))
        scored = {task.index: result for task, result in zip(long, results, strict=True)}
    return [_echo(task, request.prompts[task.index], scored.get(task.index)) for task in tasks]


def _echo(task: Task, prompt: object, rest: ScoredText | None) -> Echo:
    tokenizer, ids = task.call.tokenizer, task.ids
    first, *others = token_texts(tokenizer, ids, ())
    if isinstance(prompt, str) and ids[0] in tokenizer.special and not prompt.startswith(first):
        first, others = "", token_texts(tokenizer, ids[1:], ())  # The tokenizer has added a start token.
    text = first + "".join(others)
    rest = None if rest is None else dataclasses.replace(rest, text=text, token_texts=others)
    return Echo(ids, prompt if isinstance(prompt, str) else text, first, rest)
