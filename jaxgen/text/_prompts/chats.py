"""Checks a chat, and puts it through the tokenizer's template."""

import dataclasses
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jinja2

from jaxgen._core.sequences import common_length
from jaxgen._core.warn import warn
from jaxgen.text._prompts.pictures import Picture, image_parts, is_image, with_pictures
from jaxgen.text._tokens.tokenizer import Tokenizer

Message: TypeAlias = Mapping[str, Any]
Tool: TypeAlias = Mapping[str, Any] | Callable[..., object]

_ROLES = ("system", "user", "assistant", "tool")
_ADDS_ARGUMENTS = re.compile(r"\+ tool\['function'\]\['arguments'\] \+")  # As text, which DeepSeek's templates do.
# Arguments of `apply_chat_template` that never reach the template, and would change what it returns.
_RESERVED = frozenset(
    {"add_generation_prompt", "continue_final_message", "conversation", "max_length", "messages", "padding"}
    | {"return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize", "tokenizer_kwargs", "truncation"}
)


def template_arguments(tools: Sequence[Tool] | None, others: Mapping[str, Any] | None) -> dict[str, Any]:
    """What a template is given beside the messages."""
    if others is not None and not isinstance(others, Mapping):
        raise ValueError(f"chat_template_kwargs must be a dict, got {others!r:.60}")
    arguments = dict(others or {})
    if reserved := sorted(_RESERVED & arguments.keys()):
        raise ValueError(f"chat_template_kwargs cannot set {reserved[0]}, which is no variable of the template")
    if isinstance(switch := arguments.get("enable_thinking"), str):  # To a template, "false" is true.
        raise ValueError(f"enable_thinking must be true or false, got the string {switch!r}")
    if tools is None:
        return arguments
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) or callable(tool) for tool in tools)):
        raise ValueError(f"tools must be a list of JSON schemas or of functions, got {tools!r:.60}")
    return {**arguments, "tools": list(tools) or None}


@dataclasses.dataclass(frozen=True)
class Chat:
    """Checked messages, with the template's other arguments.

    Attributes:
        begins_turn: Whether the model writes a new message even after one of the assistant's.
    """

    tokenizer: Tokenizer
    messages: list[Message]
    arguments: dict[str, Any]
    begins_turn: bool = dataclasses.field(default=False, kw_only=True)

    @classmethod
    def parse(cls, tokenizer: Tokenizer, prompt: object, arguments: Mapping[str, Any]) -> Self:
        """Takes a list of messages, or a dict that has them beside arguments of their own."""
        if isinstance(prompt, Mapping) and "messages" in prompt:
            arguments = {**arguments, **template_arguments(prompt.get("tools"), prompt.get("chat_template_kwargs"))}
            prompt = prompt["messages"]
        if not (isinstance(prompt, Sequence) and prompt and all(isinstance(message, Mapping) for message in prompt)):
            raise ValueError(f"it must be a string, a list of chat messages or a list of token ids, got {prompt!r:.60}")
        for message in prompt:
            _check(message)
        chat = cls(tokenizer, with_pictures(prompt, tokenizer), dict(arguments))
        if unused := unused_variables(tokenizer.wrapped, arguments):
            warn(f"the chat template makes no use of {', '.join(unused)}")
        chat = chat._with_answers_as_taken()
        if chat._needs_parts():
            return dataclasses.replace(chat, messages=[_with_parts(message) for message in chat.messages])
        if any(map(_has_parts, prompt)) and not chat.pictures and not chat._reads_parts():
            return dataclasses.replace(chat, messages=[_with_one_string(message) for message in chat.messages])
        return chat

    @property
    def is_continued(self) -> bool:
        """Whether the model goes on with the last message, rather than writing a new one."""
        return self.messages[-1]["role"] == "assistant" and not self.begins_turn

    @property
    def characters(self) -> int:
        """About as many as its text has."""
        return len(repr((self.messages, self.arguments)))

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(part["image"] for part in image_parts(self.messages))

    def images(self) -> list[dict[str, Any]]:
        """As `images=` of `decode.generate`."""
        return [picture.prepared(self.tokenizer, self._image_mark).arrays for picture in self.pictures]

    def continuing(self, continues: object) -> Self:
        """The chat under this `continue_final_message`."""
        if not isinstance(continues, bool | None):
            raise ValueError(f"continue_final_message must be True or False, got {continues!r:.60}")
        if continues and not self.is_continued:
            raise ValueError("continue_final_message needs a last message of the assistant's")
        return dataclasses.replace(self, begins_turn=continues is False)

    def ids(self) -> list[int]:
        """The prompt's ids. Encoding `text()` instead would turn a control token that a user typed into a real one."""
        return self._ids()

    def closed_ids(self) -> list[int]:
        """The ids of the chat as a whole, in which the last turn is ended and no other is begun."""
        return self._ids(add_generation_prompt=False, continue_final_message=False)

    def text(self) -> str:
        arguments = {name: value for name, value in self.arguments.items() if name != "sanitize_control_tokens"}
        return self._apply(arguments, tokenize=False)

    def begun_answer(self) -> tuple[str, str]:
        """The text and the reasoning of the message that the model goes on with."""
        last = self.messages[-1] if self.is_continued else {}
        return text_of(last), last.get("reasoning_content") or ""

    def answered(self, text: str) -> Self:
        """The chat with `text` as the assistant's answer, or appended to the answer that it continues."""
        if not self.is_continued:
            parts = _has_parts(self.messages[-1])
            answer = {"role": "assistant", "content": [{"type": "text", "text": text}] if parts else text}
            return dataclasses.replace(self, messages=[*self.messages, answer], begins_turn=False)
        return self.with_last_text(text_of(self.messages[-1]) + text)

    def next_turn_start(self, ids: list[int]) -> int:
        """How many of its `ids` the next turn will begin with. A template may rewrite the turn once it is over."""
        answered = self.answered("a")
        question = next((message for message in reversed(self.messages) if message["role"] == "user"), None)
        try:
            later = dataclasses.replace(answered, messages=[*answered.messages, *filter(None, [question])]).ids()
        except ValueError:  # The template refuses that turn.
            return 0
        return common_length(ids, later)

    def with_last_text(self, text: str) -> Self:
        *before, last = self.messages
        content = [{"type": "text", "text": text}] if _has_parts(last) else text
        return dataclasses.replace(self, messages=[*before, {**last, "content": content}])

    def _ids(self, **ending: bool) -> list[int]:
        if not self.pictures:
            output = {"tokenize": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
            return self._apply(self.arguments, **output, **ending)
        if self.arguments.get("sanitize_control_tokens"):
            raise ValueError("sanitize_control_tokens does not work with images")
        first, *rest = self._apply(self.arguments, tokenize=False, **ending).split(mark := self._image_mark)
        if len(rest) != len(self.pictures):
            raise ValueError(
                f"it has {len(self.pictures)} images and {len(rest)} places for one: its text holds {mark!r}, or the "
                "chat template takes no image in such a message"
            )
        pairs = zip(self.pictures, rest, strict=True)
        return self.tokenizer.encode(first + "".join(x.prepared(self.tokenizer, mark).text + text for x, text in pairs))

    @functools.cached_property
    def _image_mark(self) -> str:
        """What the template writes for an image. In Gemma 3 that is the token before the image's own."""
        shown = Chat(self.tokenizer, [{"role": "user", "content": [{"type": "image"}]}], self._template_alone).text()
        marks = (str(getattr(self.tokenizer.processor, name, "")) for name in ("image_token", "boi_token"))
        if (mark := next((mark for mark in marks if mark and mark in shown), None)) is None:
            raise ValueError("the chat template has no place for an image")
        return mark

    @property
    def _template_alone(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name == "chat_template"}

    def _needs_parts(self) -> bool:
        """Whether the template would drop content that is one string, as SmolVLM's does."""
        wrapped, mark = self.tokenizer.wrapped, "a question"
        if getattr(wrapped, "backend", None) == "mistral_common":
            return False
        if "image" not in wrapped.get_chat_template(self.arguments.get("chat_template"), self.arguments.get("tools")):
            return False
        try:
            return mark not in Chat(self.tokenizer, [{"role": "user", "content": mark}], self._template_alone).text()
        except ValueError:
            return False

    def _apply(self, arguments: Mapping[str, Any], **output: Any) -> Any:
        ending = {"add_generation_prompt": not self.is_continued, "continue_final_message": self.is_continued}
        messages = self.messages
        if arguments.get("tools") and _needs_tools_described(self.tokenizer.wrapped, arguments):
            messages = _with_tools_described(messages, self.tokenizer, arguments)
        try:
            return self.tokenizer.wrapped.apply_chat_template(messages, **(ending | output), **arguments)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template refuses it: {error}") from error

    def _with_answers_as_taken(self) -> Self:
        """Rewrites the thoughts and the calls of earlier answers, for a template that takes them in another form."""
        wrapped = self.tokenizer.wrapped
        has_answers = any(message.get("tool_calls") or message.get("reasoning_content") for message in self.messages)
        if not has_answers or getattr(wrapped, "backend", None) == "mistral_common":
            return self
        source = wrapped.get_chat_template(self.arguments.get("chat_template"), self.arguments.get("tools"))
        return dataclasses.replace(self, messages=[_as_taken(message, source) for message in self.messages])

    def _reads_parts(self) -> bool:
        """Whether the template takes a list of parts as content. Others fail on it, drop it, or print its brackets."""
        # Each mark has a line break, which would be escaped if the template printed the list itself.
        marks = {place: f"part\n{place}." for place, message in enumerate(self.messages) if _has_parts(message)}
        marked = [
            {**message, "content": [{"type": "text", "text": marks[place]}]} if place in marks else message
            for place, message in enumerate(self.messages)
        ]
        try:
            text = dataclasses.replace(self, messages=marked).text()
        except ValueError:
            return False
        return all(mark in text for mark in marks.values())


def unused_variables(wrapped: Any, arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that the template never names. It raises if the tokenizer has no valid template."""
    if getattr(wrapped, "backend", None) == "mistral_common":  # Its template is code.
        return []
    if not ((chosen := arguments.get("chat_template")) or wrapped.chat_template):
        raise ValueError("it is a chat, and this model has no chat template; give it plain text")
    try:
        used = _variables(wrapped.get_chat_template(chosen, arguments.get("tools")))
    except (jinja2.TemplateSyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"the chat template refuses it: {error}") from error
    used |= {"chat_template", "sanitize_control_tokens", *["tools"] * _needs_tools_described(wrapped, arguments)}
    return [name for name, value in arguments.items() if value is not None and name not in used]


def _needs_tools_described(wrapped: Any, arguments: Mapping[str, Any]) -> bool:
    """DeepSeek's templates write calls, but leave it to the system message to say which tools there are."""
    if getattr(wrapped, "backend", None) == "mistral_common":
        return False
    source = wrapped.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
    return "tool\u2581call\u2581begin" in source and "tools" not in _variables(source)


def _with_tools_described(messages: list[Message], tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> list[Message]:
    """Adds the tools to the system message, with a call as the template would write it."""
    from transformers.utils.chat_template_utils import get_json_schema

    call = {"type": "function", "function": {"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}}
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}
    shown = Chat.parse(tokenizer, [question, answer, question], {"chat_template": arguments.get("chat_template")})
    example = re.search(r"<.tool.calls.begin.>.*(?:calls.end.>|call.end.>)", shown.text(), re.DOTALL)
    tools = (tool if isinstance(tool, Mapping) else get_json_schema(tool) for tool in arguments["tools"])
    lines = ["## Tools", *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)]
    lines += [f"To call one of these, write: {example[0]}"] if example else []
    own = [text_of(messages[0])] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, *lines])}, *messages[len(own) :]]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if not is_image(part))


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is {text[error.start]!r}, which is not valid Unicode") from None
    return str(text)


@functools.lru_cache(maxsize=16)
def _variables(template: str) -> frozenset[str]:
    """The names in a template's code. Its text, its strings and attributes such as `message.tools` do not count."""
    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    return frozenset(
        text for (_, before), (kind, text) in itertools.pairwise(tokens) if kind == "name" and before != "."
    )


def _check(message: Message) -> None:
    has_content = isinstance(message.get("content"), str) or _has_parts(message)
    if "role" not in message or not (has_content or (message.get("content") is None and "tool_calls" in message)):
        raise ValueError(f"a chat message needs a role and a string or text parts as its content, got {message!r:.60}")
    if _has_parts(message):
        for part in message["content"]:
            is_text = isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
            if not (is_text or is_image(part)):
                raise ValueError(
                    f'a part of a message must be {{"type": "text", "text": ...}} or an image, got {part!r:.60}'
                )
    require_unicode(text_of(message))
    # Most templates copy any role into the prompt, so a misspelt one would only make the answer worse.
    meant = unicodedata.normalize("NFKC", str(message["role"])).casefold().strip(" .:")
    if meant in _ROLES and message["role"] != meant:
        raise ValueError(f"a chat message has the role {message['role']!r}; write {meant!r}")


def _as_taken(message: Message, template: str) -> Message:
    calls, reasoning = message.get("tool_calls"), message.get("reasoning_content")
    # gpt-oss refuses a call that has both a thought and content.
    if reasoning and "message.thinking" in template and not (calls and message.get("content")):
        message = {"thinking": reasoning, **message}
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) and "function" in call for call in calls):
        return message
    if "<tool_call>" in template and "tool_calls" not in template:  # SmolLM3 reads only the content.
        written = (f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls)
        return {**message, "content": "\n".join(filter(None, [text_of(message), *written]))}
    if len(calls) > 1 and "only supports single tool-calls" in template:  # Llama 3 writes several all the same.
        functions = ({"name": c["function"].get("name"), "parameters": c["function"].get("arguments")} for c in calls)
        joined = "; ".join(json.dumps(function, ensure_ascii=False) for function in functions)
        return {"role": message["role"], "content": text_of(message) + joined}
    if _ADDS_ARGUMENTS.search(template):
        return {**message, "tool_calls": [{**call, "function": _with_json_text(call["function"])} for call in calls]}
    return message


def _with_json_text(function: Message) -> Message:
    arguments = function.get("arguments")
    return (
        {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}
        if isinstance(arguments, Mapping)
        else function
    )


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list | tuple)


def _with_one_string(message: Message) -> Message:
    return {**message, "content": text_of(message)} if _has_parts(message) else message


def _with_parts(message: Message) -> Message:
    return message if _has_parts(message) else {**message, "content": [{"type": "text", "text": text_of(message)}]}
