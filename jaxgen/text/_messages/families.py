"""Response templates, in transformers' format, for the chat families whose tokenizers have none."""

from typing import Any, TypeAlias

Field: TypeAlias = dict[str, Any]

_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _thought(opening: str, closing: str) -> Field:
    """Only the start of an answer opens a thought. Later, the same tag is text."""
    return {"open_pattern": rf"\A\s*{opening}", "close_pattern": rf"{closing}\s*"}


def _calls(opening: str, closing: str, **others: Any) -> Field:
    field = {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _NAMED}
    return {**field, "repeats": True, **others}


def _deepseek(head: str, tail: str) -> Field:
    def tag(words: str) -> str:
        return f"<\uff5c{words.replace(' ', chr(0x2581))}\uff5c>"

    opening = f"(?:{tag('tool calls begin')})?{tag('tool call begin')}{head.replace('SEP', tag('tool sep'))}"
    return _calls(opening, rf"{tail}{tag('tool call end')}\s*(?:{tag('tool calls end')})?")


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
_CALLS: dict[tuple[str, ...], Field | None] = {
    # gpt-oss names the tool before its channel or after it.
    ("<|channel|>analysis",): _calls(
        rf"(?:<\|channel\|>commentary)? ?to=functions\.{_NAME}(?:<\|channel\|>commentary)? ?(?:<\|constrain\|>)?"
        r"(?:json)?<\|message\|>",
        r"<\|call\|>",
    ),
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
    ("<tool_call>", "<arg_key>"): None,  # GLM has the next row's tags, with no JSON between them.
    ("<tool_call>",): _calls(  # Qwen2.5, Qwen3 and SmolLM3
        r"\s*<tool_call>", r"</tool_call>\s*", transform={"type": "function", "function": "{content}"}
    ),
    ("[TOOL_CALLS]", "[ARGS]"): _calls(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>"),
    ("[TOOL_CALLS]",): _calls(  # Mistral's earlier models write one list.
        r"\[TOOL_CALLS\]",
        "</s>",
        transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        transform_each=True,
    ),
    (_DEEPSEEK, "```json"): _deepseek(rf"functionSEP{_NAME}\n```json\n", r"\n```"),
    (_DEEPSEEK,): _deepseek(f"{_NAME}SEP", ""),
    ("<|start_header_id|>", "ipython"): _calls(  # Llama 3.1 to 3.3
        rf'(?:<\|python_tag\|>)?\{{(?:"type": "function", )?"name": ?"{_NAME}", ?"parameters":',
        r"\}\s*(?:<\|eot_id\|>|<\|eom_id\|>|\Z)",
    ),
}
_HEADERS: dict[tuple[str, ...], str] = {
    ("<|channel|>analysis",): r"<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|><\|start\|>assistant",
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
