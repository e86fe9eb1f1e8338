"""Response templates, in transformers' format, for the chat families whose tokenizers have none."""

from typing import Any, TypeAlias

Field: TypeAlias = dict[str, Any]

_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _thought(opening: str, closing: str) -> Field:
    """A thought opens only at the start of an answer, or straight after another. Later, the same tag is text."""
    return {"open_pattern": rf"(?:\A|(?<={closing}\s*))\s*{opening}", "close_pattern": rf"{closing}\s*"}


def _calls(opening: str, closing: str, **others: Any) -> Field:
    field = {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _NAMED}
    return {**field, "repeats": True, **others}


def _deepseek(head: str, tail: str) -> Field:
    def tag(words: str) -> str:
        return f"<\uff5c{words.replace(' ', chr(0x2581))}\uff5c>"

    opening = f"(?:{tag('tool calls begin')})?{tag('tool call begin')}{head.replace('SEP', tag('tool sep'))}"
    return _calls(opening, rf"{tail}{tag('tool call end')}\s*(?:{tag('tool calls end')})?")


_AFTER_JSON = r"(?<=[}\]])"  # A call that has no closing tag ends where its JSON does.
_CHANNEL = r"(?:<\|channel\|>(?:commentary|analysis))?"
_FORMAT = r" ?(?:<\|constrain\|>)?(?:json|code)?<\|message\|>"
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}

_DEEPSEEK = "tool\u2581call\u2581begin"

# In each table, the first row whose marks are all in the chat template is the family's.
_THOUGHTS: dict[tuple[str, ...], Field] = {
    ("<|channel|>analysis",): {
        "open": "<|channel|>analysis<|message|>",
        "close": "<|end|><|start|>assistant",
    },
    ("<|channel>",): _thought(r"<\|channel>thought\n", r"<channel\|>"),
    ("[THINK]",): _thought(r"\[THINK\]", r"\[/THINK\]"),
    ("think>",): _thought("<think>", "</think>"),
}
_CALLS: dict[tuple[str, ...], Field] = {
    # gpt-oss names the tool before its channel or after it.
    ("<|channel|>analysis",): _calls(rf"{_CHANNEL} ?to=functions\.{_NAME}{_CHANNEL}{_FORMAT}", r"<\|call\|>"),
    ("<|tool_call>",): _calls(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    ("<tool_call>", "<function="): _calls(  # Qwen3-Coder and Qwen3.5
        rf"\s*<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>\s*",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    ),
    ("<tool_call>", "<arg_key>"): _calls(  # GLM
        rf"\s*<tool_call>{_NAME}",
        r"</tool_call>\s*",
        content="xml-inline",
        content_args={"tag_pattern": r"<arg_key>(?P<key>[^<\n]+)</arg_key>\n?<arg_value>(?P<value>.*?)</arg_value>"},
    ),
    ("<tool_call>",): _calls(  # Qwen2.5, Qwen3, SmolLM3 and Granite 4
        r"\s*<tool_call>", r"</tool_call>\s*", transform={"type": "function", "function": "{content}"}
    ),
    ("<|tool_call|>",): _calls(r"<\|tool_call\|>", _AFTER_JSON, transform=_LISTED, transform_each=True),  # Granite 3
    ("[TOOL_CALLS]", "[CALL_ID]"): _calls(
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\](?P<id>[a-zA-Z0-9]+))?\[ARGS\]", _AFTER_JSON
    ),
    ("[TOOL_CALLS]", "[ARGS]"): _calls(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", _AFTER_JSON),
    # Mistral's earlier models write one list.
    ("[TOOL_CALLS]",): _calls(r"\[TOOL_CALLS\]", _AFTER_JSON, transform=_LISTED, transform_each=True),
    (_DEEPSEEK, "```json"): _deepseek(rf"functionSEP{_NAME}\n```json\n", r"\n```"),
    (_DEEPSEEK,): _deepseek(f"{_NAME}SEP", ""),
    ("<|start_header_id|>", "ipython"): _calls(  # Llama 3.1 to 3.3
        rf'(?:; ?)?(?:<\|python_tag\|>)?\{{(?:"type": "function", )?"name": ?"{_NAME}", ?"parameters":', r"\}"
    ),
}
_HEADERS: dict[tuple[str, ...], str] = {
    ("<|channel|>analysis",): rf"<\|channel\|>(?:final|commentary){_FORMAT}|<\|end\|><\|start\|>assistant",
}
"""What a family writes round its content."""


def family_template(chat_template: str) -> dict[str, Any]:
    """The template of an answer by itself, with no prompt before it. For an unknown family, all of it is content."""

    def row(table: dict[tuple[str, ...], Any]) -> Any:
        return next((value for marks, value in table.items() if all(mark in chat_template for mark in marks)), None)

    content: Field = {"content_args": {"strip": False}, "repeats": True, "join": ""}
    if headers := row(_HEADERS):
        content["close_pattern"] = headers
    fields = {"reasoning_content": row(_THOUGHTS), "tool_calls": row(_CALLS), "content": content}
    return {"start_anchor_pattern": r"\A", "fields": {name: field for name, field in fields.items() if field}}
