"""An episode holds the tokens that were written, and between them those of the real template."""

import json
import re

import numpy as np
import pytest
from support.text import chats
from support.text.chats import QUESTION, Script, call, tool

from jaxgen import decode
from jaxgen.text import Episode, GeneratedText

pytestmark = pytest.mark.filterwarnings("ignore:the chat template makes no use")

TOOLS = [tool("add", a={"type": "integer"})]
AGAIN = {"role": "user", "content": "Again."}
REPLY = {"role": "tool", "name": "add", "content": "2"}


def answer(episode, tokens, **message):
    nothing, texts = [0.0] * len(tokens), [""] * len(tokens)
    message = {"role": "assistant", "content": "", **message}
    return GeneratedText(
        "", 0.0, "stop", tokens, texts, nothing, nothing, message=message, prompt_tokens=episode.tokens
    )


def template_ids(pipe, messages, **arguments):
    return pipe._call(None, arguments).task(0, messages).ids


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "gemma4", "gptoss", "deepseekv3_v4"]
)
def test_where_a_template_keeps_the_history_an_episode_is_the_template(name):
    pipe = chats.pipeline(name)
    ends = pipe.generation_config["eos_token_id"]
    episode = pipe.episode(QUESTION, tools=TOOLS)
    message = {"role": "assistant", "content": "", "tool_calls": [call("add", a=1)]}
    whole = template_ids(pipe, [*QUESTION, message, REPLY], tools=TOOLS)
    rest = whole[len(episode.tokens) :]
    tokens = rest[: next(at for at, token in enumerate(rest) if token in ends) + 1]
    # A stop string may have ended it before the end token.
    for own in (tokens, tokens[:-1]):
        later = episode.extend(answer(episode, own, **message), [REPLY])
        assert (later.tokens, later.messages) == (whole, [*QUESTION, message, REPLY])
        assert later.score_mask == [0] * len(episode.tokens) + [1] * len(own) + [0] * (len(rest) - len(own))


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gemma4", "deepseekv3_v4", "smollm2"])
def test_so_it_is_after_plain_text(name):
    pipe = chats.pipeline(name)
    episode, tok = pipe.episode(QUESTION), pipe.tokenizer
    for own in (tok.encode("AB"), [*tok.encode("AB"), tok.eos_token_id]):
        later = episode.extend(answer(episode, own, content="AB"), AGAIN)
        assert later.tokens == template_ids(pipe, later.messages)


FAMILIES = ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gemma4", "gptoss", "deepseekv3_v4", "glm4_7"]
OPENS_A_REPLY = {"<|user|>", "<|observation|>", "<|tool_response>"}


@pytest.mark.parametrize(("name", "end"), [(name, end) for name in FAMILIES for end in chats.ends(name)])
@pytest.mark.parametrize("kind", ["text", "call", "malformed call"])
def test_after_any_end_token_the_reply_follows_with_its_own_marker_once(name, end, kind):
    pipe, reply = chats.pipeline(name), AGAIN if kind == "text" else REPLY
    tok, calls = pipe.tokenizer, {"tool_calls": [call("add", a=1)]}
    said = {"role": "assistant", **({"content": "AB"} if kind == "text" else {"content": "", **calls})}
    whole = tok.decode(template_ids(pipe, [*QUESTION, said, reply], tools=TOOLS))
    marks = "|".join(map(re.escape, [*chats.ends(name), "<|end|>"]))
    marker, rest = re.fullmatch(rf".*(?:AB|add.*?1).*?({marks})(.*)", whole[whole.rindex("Go.") :], re.DOTALL).groups()

    episode = pipe.episode(QUESTION, tools=TOOLS)
    own = tok.encode(f"AB{end}")
    later = episode.extend(answer(episode, own, **(calls if kind == "call" else {"content": "AB"})), reply)
    added = tok.decode(later.tokens[len(episode.tokens) + len(own) :])
    assert added == (marker + rest if marker in OPENS_A_REPLY - {end} else rest)


def test_training_sees_what_was_sampled():
    pipe = chats.pipeline("qwen3")
    tok, first = pipe.tokenizer, pipe.episode(QUESTION)
    # The template drops this thought from the next turn, and the tokenizer would write "the" as one token.
    spelt = Script.of(tok, "<think>Hm.</think>t<|endoftext|>h<|endoftext|>e").tokens
    script = Script(np.concatenate([spelt[spelt != 0], spelt[-2:]]))
    with pipe.engine() as engine:
        one = engine.submit(first, transform=script).result()[0]
        second = first.extend(one, [AGAIN])
        two = engine.submit({"prompt": second, "max_new_tokens": 2}, transform=script).result()[0]
        cut = second.extend(two)
        three = engine.submit(cut, transform=Script.of(tok, "m</think>So.")).result()[0]
    last = cut.extend(three)
    bridge = tok.encode("\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n")
    assert last.tokens == first.tokens + one.tokens + bridge + two.tokens + three.tokens
    assert template_ids(pipe, second.messages) != second.tokens
    assert two.cached_tokens >= len(first.tokens) + len(one.tokens) - 1
    assert last.messages[1:] == [one.message, AGAIN, {"role": "assistant", "reasoning_content": "Hm", "content": "So."}]
    assert first.messages == QUESTION

    batch, logprobs = Episode.pad([second, last])
    np.testing.assert_allclose(decode.score(pipe.model, **batch).logprobs, logprobs, atol=1e-4)
    assert (logprobs < 0).sum() == 2 * len(one.tokens) + len(two.tokens) + len(three.tokens)
    assert pipe.score(second, "<think>H")[0].logprobs == pytest.approx(two.logprobs, abs=1e-4)
    assert json.loads(json.dumps(last.to_dict()))["tokens"] == last.tokens


def test_misuse_is_named():
    pipe = chats.pipeline("qwen3")
    episode, other = pipe.episode(QUESTION), pipe.episode(QUESTION, enable_thinking=False)
    with pytest.raises(ValueError, match="not an answer to this episode"):
        episode.extend(answer(other, [5]))
    with pytest.raises(ValueError, match="keeps the tools"):
        pipe(episode, tools=TOOLS)
    with pytest.raises(ValueError, match="episode of another tokenizer"):
        chats.pipeline("llama3_1")(episode)
    with pytest.raises(ValueError, match="length must be at least"):
        Episode.pad([episode], 3)
    with pytest.raises(TypeError, match="list of chat messages"):
        pipe.episode("Go.")
