"""`JaxgenLM`."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jinja2
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from jaxgen._core.arguments import whole_number
from jaxgen._core.warn import warn
from jaxgen.harness._generation import generate_texts
from jaxgen.text import Pipeline
from jaxgen.text._call import BATCH_SIZE
from jaxgen.text._prompts.chats import template_arguments
from jaxgen.text._scoring.batches import Pair, score_pairs
from jaxgen.text._tokens.tokenizer import Tokenizer

_Answer = TypeVar("_Answer")


@register_model("jaxgen")
class JaxgenLM(TemplateLM):
    """A model for lm-evaluation-harness, which tokenises, truncates and stops as the harness's `hf` model does.

    Args:
        pretrained: A name on the Hugging Face Hub, a folder, or a `jaxgen.Pipeline` around any model.
        batch_size: The most sequences that run at once. `"auto"` searches for nothing: it is `max_batch_size`, or 16.
        max_batch_size: What `"auto"` stands for.
        max_length: The most tokens that the model sees at once. By default its context, else the tokenizer's, else
            2048.
        add_bos_token: Whether texts begin with the start token. By default the tokenizer decides; false leaves out all
            of its special tokens.
        prefix_token_id: What stands for an empty context. By default the start token, else the end token.
        device: It must agree with JAX, which chooses the device. The harness's default, `"cuda:0"`, agrees with any.
        chat_template_args: The chat template's variables, such as `tools`.
        enable_thinking: One of those. If it is true, `think_end_token` is needed.
        think_end_token: A string or a token id. Generated text up to its last occurrence is left out.
        trust_remote_code: Taken because the harness's flag, which is for data sets too, sets it. No such code is run.
        **loading: As for `jaxgen.Pipeline.from_pretrained`.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Pipeline,
        *,
        batch_size: int | str = BATCH_SIZE,
        max_batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        device: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        trust_remote_code: bool | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        _check_device(device)
        self.batch_size = _read_batch_size(batch_size, max_batch_size)
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, such as '</think>', to tell thoughts from answers")
        self._thinks = bool(enable_thinking)
        self._think_end = int(str(think_end_token)) if str(think_end_token).isdecimal() else think_end_token
        self._template_arguments = template_arguments(None, chat_template_args)
        if enable_thinking is not None:
            self._template_arguments["enable_thinking"] = enable_thinking
        if isinstance(pretrained, Pipeline) and loading:
            raise TypeError(f"a Pipeline is already loaded, so it takes no {', '.join(loading)}")
        pipe = pretrained if isinstance(pretrained, Pipeline) else Pipeline.from_pretrained(pretrained, **loading)
        if pipe.generation_config:
            raise ValueError("each task brings its own generation settings: pass gen_kwargs, not a generation_config")
        self.model, self.tokenizer = pipe.model, pipe.tokenizer
        self.backend = "seq2seq" if self.model.is_encoder_decoder else "causal"

        if max_length is None:
            max_length = self.model.max_positions or self.model.trained_positions
        if max_length is None:
            max_length = resolve_max_length(None, self.tokenizer)
        self.max_length = whole_number("max_length", max_length, 1)
        if self.model.max_positions is not None and self.max_length > self.model.max_positions:
            raise ValueError(f"max_length is {max_length}, and the model has {self.model.max_positions} positions")
        if add_bos_token and self.tokenizer.bos_token_id is None:
            raise ValueError("add_bos_token is set, and the tokenizer has no start token")
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        for token in (self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return token
        raise ValueError("the tokenizer has no start or end token to stand for an empty context: pass prefix_token_id")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            # A chat template may have written the start token already.
            has_start = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_start and self._add_bos_token is not False
        ids = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        start = [self.tokenizer.bos_token_id]
        return start + ids if add_special_tokens and self._add_bos_token and ids[:1] != start else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(
                chat_history, tokenize=False, **ending, **self._template_arguments
            )
        except jinja2.TemplateError as error:
            if not any(message["role"] == "system" for message in chat_history):
                raise
            warn(f"system messages are left out, since the chat template refuses them: {error}")
        others = [message for message in chat_history if message["role"] != "system"]
        return self.apply_chat_template(others, add_generation_prompt)

    def get_model_info(self) -> dict[str, Any]:
        weights = jax.tree.leaves(self.model)
        return {
            "model_num_parameters": sum(weight.size for weight in weights),
            "model_dtype": ", ".join(sorted({str(weight.dtype) for weight in weights})),
            "jax_backend": jax.default_backend(),
        }

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """The log-probability of each whole text, scored in windows of `max_length` tokens."""
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                windows.append(Pair(*make_disjoint_window(window)))

        totals = [0.0] * len(requests)
        scores = score_pairs(self.model, windows, self.batch_size)
        for index, scored in tqdm(scores, "loglikelihood_rolling", len(windows), disable=disable_tqdm):
            totals[owners[index]] += math.fsum(scored.logprobs)
        return self._collect("loglikelihood_rolling", [request.args for request in requests], enumerate(totals), True)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """The text that follows each context, up to the first of its stop strings."""
        arguments = [request.args for request in requests]
        return self._collect("generate_until", arguments, self._generate(arguments), disable_tqdm)

    def _generate(self, arguments: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[tuple[int, str]]:
        groups: dict[str, dict[int, list[int]]] = {}
        for index, (context, settings) in enumerate(arguments):
            prompts = groups.setdefault(json.dumps(settings, default=repr), {})
            prompts[index] = self.tok_encode(context) or [self.prefix_token_id]
        tokenizer = Tokenizer(self.tokenizer)
        for prompts in groups.values():
            _, settings = arguments[min(prompts)]
            yield from generate_texts(
                self.model,
                tokenizer,
                prompts,
                settings,
                context=self.max_length,
                batch_size=self.batch_size,
                think_end=self._think_end,
            )

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._thinks:
            raise ValueError("enable_thinking is for tasks that generate: a given answer has no thoughts before it")
        pairs = [self._fit(*request) for request in requests]
        if cut := sum(len(pair.context) < len(context) for pair, (_, context, _) in zip(pairs, requests, strict=True)):
            warn(f"{cut} of {len(pairs)} contexts are cut on the left to fit max_length ({self.max_length})")
        scores = score_pairs(self.model, pairs, self.batch_size)
        answers = ((index, (math.fsum(scored.logprobs), scored.is_greedy)) for index, scored in scores)
        return self._collect("loglikelihood", [texts for texts, _, _ in requests], answers, disable_tqdm)

    def _fit(self, texts: tuple[str, str], context: list[int], continuation: list[int]) -> Pair:
        """Cuts the start off a context that is too long."""
        if not 0 < len(continuation) <= self.max_length:
            raise ValueError(
                f"the continuation {texts[1]!r:.60} has {len(continuation)} tokens after the context "
                f"{texts[0][-40:]!r}; it needs from 1 to max_length ({self.max_length})"
            )
        # A decoder's last token is only predicted, so it takes no position.
        room = self.max_length if self.model.is_encoder_decoder else self.max_length + 1 - len(continuation)
        return Pair(context[-room:] or [self.prefix_token_id], continuation)

    def _collect(
        self, kind: str, arguments: Sequence[Any], answers: Iterable[tuple[int, _Answer]], quiet: bool
    ) -> list[_Answer]:
        """Puts answers in the order of their requests. Each is cached at once, so an interrupted run can go on."""
        collected = {}
        for index, answer in tqdm(answers, kind, len(arguments), disable=quiet):
            self.cache_hook.add_partial(kind, arguments[index], answer)
            collected[index] = answer
        return [collected[index] for index in range(len(arguments))]


def _read_batch_size(batch_size: int | str, auto: int | None) -> int:
    if isinstance(batch_size, str) and batch_size.partition(":")[0] == "auto":
        return whole_number("max_batch_size", BATCH_SIZE if auto is None else auto, 1)
    return whole_number("batch_size", int(batch_size) if str(batch_size).isdecimal() else batch_size, 1)


def _check_device(device: str | None) -> None:
    backend = jax.default_backend()
    if device not in (None, "cuda:0", backend, "cuda" if backend == "gpu" else backend):
        raise ValueError(
            f"device is {device!r}, and JAX runs on its default {backend} device; "
            "choose another with JAX_PLATFORMS or CUDA_VISIBLE_DEVICES"
        )
