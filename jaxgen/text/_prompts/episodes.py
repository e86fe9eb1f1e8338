"""`Episode`: a chat that keeps the very tokens that the model wrote."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgen._core.arguments import whole_number
from jaxgen._core.buckets import bucket
from jaxgen._core.sequences import common_length
from jaxgen.text._prompts.chats import Chat, Message
from jaxgen.text._prompts.pictures import with_images, with_pictures
from jaxgen.text._results import GeneratedText, Result, plain


@dataclasses.dataclass(frozen=True)
class RecordedChat(Chat):
    """A chat whose ids are given, whatever its template would make of the messages.

    Attributes:
        turn_start: Where its last answer begins, or its next.
    """

    tokens: tuple[int, ...] = ()
    turn_start: int = 0

    def ids(self) -> list[int]:
        return list(self.tokens)

    closed_ids = ids

    def text(self) -> str:
        return self.tokenizer.decode(self.tokens)

    def begun_answer(self) -> tuple[str, str]:
        if self.turn_start == len(self.tokens):
            return super().begun_answer()
        return self.tokenizer.decode(self.tokens[self.turn_start :]), ""

    def next_turn_start(self, ids: list[int]) -> int:
        return len(ids)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episode(Result):
    """A chat as a model has seen it, token by token. It is a prompt, and immutable. `Pipeline.episode` makes one.

    A chat template may rewrite earlier turns, and a text may be tokenised in another way than it was written. An
    episode only appends, so training sees the tokens that were sampled, and each turn can use the last one's cache.

    Example:
        ```python
        pipe = jaxgen.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        episode = pipe.episode([{"role": "user", "content": "Name a river."}])
        answer = pipe(episode, max_new_tokens=8).generations[0][0]
        episode = episode.extend(answer, [{"role": "user", "content": "Another."}])
        assert sum(episode.score_mask) == len(answer.tokens)
        ```
    """

    _chat: RecordedChat
    _logprobs: tuple[float | None, ...]  # `None` where the model did not write the token.
    _ends: frozenset[int]

    @classmethod
    def _of(cls, chat: Chat, ids: Sequence[int], ends: Iterable[int]) -> "Episode":
        recorded = RecordedChat(chat.tokenizer, copy.deepcopy(chat.messages), chat.arguments, tuple(ids), len(ids))
        return cls(recorded, (None,) * len(ids), frozenset(ends))

    @property
    def messages(self) -> list[Message]:
        """The chat so far."""
        return copy.deepcopy(with_images(self._chat.messages, [picture.image for picture in self._chat.pictures]))

    @property
    def images(self) -> list[dict[str, Any]]:
        """The processor's arrays for each of its images, as `images=` takes them."""
        return self._chat.images()

    @property
    def tokens(self) -> list[int]:
        """The token ids of the whole episode."""
        return self._chat.ids()

    @property
    def score_mask(self) -> list[int]:
        """For each token, 1 if the model wrote it, and 0 if the template did."""
        return [int(logprob is not None) for logprob in self._logprobs]

    @property
    def logprobs(self) -> list[float]:
        """For each token, the model's own log-probability when it wrote it; 0 for the template's."""
        return [logprob or 0.0 for logprob in self._logprobs]

    def extend(self, result: GeneratedText, messages: Message | Iterable[Message] = ()) -> "Episode":
        """Returns the episode with an answer's own tokens, and then the template's for the replies and the next turn.

        Args:
            result: An answer to this episode. If it was cut short, the template's tokens end its turn.
            messages: The replies, from tools or the user. With none, the episode ends with the answer, and as a prompt
                it has the model go on with that.

        Raises:
            ValueError: The result is for another prompt, or the template refuses the replies.
        """
        chat, replies = self._chat, [messages] if isinstance(messages, Mapping) else list(messages)
        if not all(isinstance(reply, Mapping) for reply in replies):
            raise ValueError(f"the replies must be chat messages, got {replies!r:.60}")
        replies = copy.deepcopy(with_pictures(replies, chat.tokenizer))
        if not isinstance(result, GeneratedText):
            raise TypeError(f"result must be one GeneratedText, got {type(result).__name__}")
        if result.prompt_tokens != self.tokens or result.message is None:
            raise ValueError(
                "result is not an answer to this episode: pass the episode as the prompt, and do not cut it"
            )
        history = [*chat.messages[: -1 if chat.is_continued else None], copy.deepcopy(result.message)]
        tokens = (*chat.tokens, *result.tokens)
        added = self._after_answer(history, replies, tokens[-1]) if replies else []
        tokens, turn_start = (*tokens, *added), len(tokens) + len(added) if replies else chat.turn_start
        later = dataclasses.replace(chat, messages=[*history, *replies], tokens=tokens, turn_start=turn_start)
        return Episode(later, (*self._logprobs, *result.logprobs, *[None] * len(added)), self._ends)

    @staticmethod
    def pad(episodes: Iterable["Episode"], length: int | None = None) -> tuple[dict[str, Any], np.ndarray]:
        """Makes a batch, padded on the right.

        Args:
            episodes: One for each row.
            length: That of the rows. Under `jit`, a fixed one compiles once. By default the longest, rounded up.

        Returns:
            The `input_ids`, `attention_mask` and `score_mask` for `decode.score`, with `images` if there are any;
            and the `logprobs` in the same shape.
        """
        if not (listed := list(episodes)):
            raise ValueError("episodes is empty")
        longest = max(len(episode._logprobs) for episode in listed)
        length = bucket(longest) if length is None else whole_number("length", length, longest)
        (ids, real, scored), logprobs = (
            np.zeros((3, len(listed), length), np.int32),
            np.zeros((len(listed), length), np.float32),
        )
        for row, episode in enumerate(listed):
            at = row, slice(len(episode._logprobs))
            ids[at], real[at], scored[at], logprobs[at] = episode.tokens, 1, episode.score_mask, episode.logprobs
        batch: dict[str, Any] = {"input_ids": ids, "attention_mask": real, "score_mask": scored}
        images = [image for episode in listed for image in episode.images]
        return batch | ({"images": images} if images else {}), logprobs

    def to_dict(self) -> dict[str, Any]:
        """`messages`, `tokens`, `score_mask` and `logprobs`, as values that JSON can hold."""
        return plain({name: getattr(self, name) for name in ("messages", "tokens", "score_mask", "logprobs")})

    def __repr__(self) -> str:
        return f"<Episode of {len(self._chat.messages)} messages and {len(self._logprobs)} tokens>"

    def _after_answer(self, history: list[Message], replies: list[Message], last: int) -> list[int]:
        """The template's tokens from the end of an answer on. `last` is the answer's last token."""
        tokenizer, (*before, answer) = self._chat.tokenizer, history
        if replies[0].get("role") == "tool" and not answer.get("tool_calls"):
            # A reply may tell the model that its call was malformed, and a template drops a reply to no call.
            answer = {
                **answer,
                "tool_calls": [_call_answered_by(reply) for reply in replies if reply["role"] == "tool"],
            }
        tail_with = functools.partial(self._tail, before, answer)
        tail = tail_with(replies)
        end = next((at for at, token in enumerate(tail) if token in self._ends), None)
        if not answer.get("tool_calls") and (end is None or tokenizer.decode(tail[:end]).strip()):
            if not tail or tail[0] not in tokenizer.special:
                return tail
            end = 0
        if end is None:
            raise ValueError("the chat template writes no end token after a tool call, so the turn's end is unknown")
        # Up to there the tail closes a call, which the model has done. Its own end token stands for the template's.
        is_written = last == tail[end] or (last in self._ends and not self._opens_reply(tail[end], tail_with, replies))
        return tail[end + is_written :]

    def _tail(self, before: list[Message], answer: Message, replies: list[Message]) -> list[int]:
        """What two chats end with that differ only in the last thing that the answer says."""
        for stand_in in (_calling, _saying):
            chats = [[*before, stand_in(answer, mark), *replies] for mark in "12"]
            parsed = (Chat.parse(self._chat.tokenizer, chat, self._chat.arguments) for chat in chats)
            one, other = (chat.ids() if replies else chat.closed_ids() for chat in parsed)
            if one != other:
                return one[len(one) - common_length(one[::-1], other[::-1]) :]
        raise ValueError("the chat template leaves the answer out, so the tokens that follow it cannot be found")

    def _opens_reply(self, token: int, tail_with: Callable[[list[Message]], list[int]], replies: list[Message]) -> bool:
        """Whether an end token is the reply's own marker, as GLM's are: the answer has none, or each reply has one."""
        if self._ends.isdisjoint(tail_with([])):
            return True
        try:
            return [tail_with(replies[:1] * count).count(token) for count in (1, 2)] == [1, 2]
        except ValueError:  # The template takes no two such replies in a row.
            return False


def _call_answered_by(reply: Message) -> Message:
    function = {"name": reply.get("name", "tool"), "arguments": {}}
    return {"type": "function", "id": reply.get("tool_call_id", "0" * 9), "function": function}


def _calling(answer: Message, mark: str) -> Message:
    """An answer that calls the same tools with `mark`. It has no content, which Gemma 4 would put after the replies."""
    calls = [
        {**call, "function": {**call["function"], "arguments": {"a": mark}}} for call in answer.get("tool_calls", ())
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} if calls else _saying(answer, mark)


def _saying(answer: Message, mark: str) -> Message:
    """An answer whose content is `mark`. It also serves a template that does not write calls."""
    return {"role": "assistant", "content": mark}
