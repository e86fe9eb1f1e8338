"""The real chat templates that TRL carries, on a tokenizer of bytes and tags, and a way to script the answers."""

import functools
import importlib.metadata
import re

import jax.numpy as jnp
import numpy as np

import jaxgen
from jaxgen import transforms as tx
from support.text import families

ENDS = {
    "qwen": ["<|im_end|>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "mistral": ["</s>"],
    "gemma": ["<turn|>", "<|tool_response>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "smollm": ["<|im_end|>"],
    "nemotron": ["<|im_end|>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
}
_SPECIAL = re.compile(r'<[|\uff5c][\w"|\u2581\uff5c]+>|<\w+\|>|\[/?(?:INST|THINK|ARGS|CALL_ID|TOOL_[A-Z]+)\]')
_ORDINARY = re.compile("</?(?:think|tool_call|arg_key|arg_value)>")

QUESTION = [{"role": "user", "content": "Go."}]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    described = {key: {"description": "", **part} for key, part in properties.items()}
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": {**parameters, "properties": described}},
    }


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def template(name):
    if name == "mistral_small_3_2":  # It differs from the later ones in giving each call an id.
        source = template("mistral_medium_3_5")
        assert source.count("[ARGS]") == 1
        return source.replace("[ARGS]", "[CALL_ID]' + tool['id'] + '[ARGS]")
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def ends(name):
    return next(texts for family, texts in ENDS.items() if name.startswith(family))


@functools.cache
def tokenizer(name, source=None):
    """Each tag of the template is one token. As in Qwen's tokenizer, some are not special."""
    tok, source = families.new_tokenizer("bytes"), source or template(name)
    tok.add_special_tokens(
        {"eos_token": ends(name)[0], "extra_special_tokens": sorted({*ends(name), *_SPECIAL.findall(source)})}
    )
    tok.add_tokens(sorted(set(_ORDINARY.findall(source))))
    tok.chat_template = source
    return tok


def pipeline(name, source=None, **config):
    tok = tokenizer(name, source)
    config = {"eos_token_id": tok.convert_tokens_to_ids(ends(name)), "max_new_tokens": 250, **config}
    return jaxgen.Pipeline(families.pipeline("bytes").model, tok, config)


class Script(tx.Transform):
    """Favours the given tokens in turn, and bans nothing."""

    tokens: np.ndarray

    takes_padding = True

    @classmethod
    def of(cls, tok, text):
        ids = tok.encode(text, add_special_tokens=False)
        return cls(np.array(ids + [tok.eos_token_id] * (400 - len(ids)), np.int32))

    def __call__(self, logits, context=None):
        wanted = jnp.take(self.tokens, context.num_generated, mode="clip")
        return logits + 50.0 * (jnp.arange(logits.shape[-1]) == wanted[..., None])


def written(pipe, message, **arguments):
    """The text that the template gives a message after the prompt, in the chat that goes on from it."""
    reply = {"role": "tool", "name": "add", "content": "2"}
    later = [*QUESTION, message, *[reply] * ("tool_calls" in message)]
    prompt = pipe._call(None, {**arguments, "include_prompt": True}).task(0, QUESTION).lead
    chat = pipe._call(None, arguments)._intake.check(later)
    whole = chat._apply(chat.arguments, tokenize=False, add_generation_prompt=False, continue_final_message=False)
    assert whole.startswith(prompt), "the next turn must begin with this one's prompt"
    return whole.removeprefix(prompt)


def joined(deltas):
    """The message that a stream's deltas add up to."""
    message = {"role": "assistant", "content": ""}
    for delta in deltas:
        assert all(delta.values())
        for name, more in delta.items():
            message[name] = message[name] + more if name in message else more
    return message
