"""Turns a prompt into the ids that a given model takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

from jaxgen._core.errors import TooLongError
from jaxgen._protocols.model import Model
from jaxgen.text._prompts.chats import Chat, require_unicode
from jaxgen.text._prompts.episodes import Episode
from jaxgen.text._prompts.forms import Prompt, is_id, without_settings
from jaxgen.text._tokens.languages import Languages
from jaxgen.text._tokens.tokenizer import Tokenizer

Checked: TypeAlias = str | Chat | list[int]

_SHORT_TEXT = 2**16  # Characters that are tokenised in a moment.


@dataclasses.dataclass(frozen=True)
class Intake:
    """Checks and encodes prompts for one call.

    Attributes:
        config: The generation config, which may name a start token.
        template_arguments: What a chat's template is given beside the messages.
        continues: The call's `continue_final_message`.
    """

    model: Model
    tokenizer: Tokenizer
    config: Mapping[str, Any]
    template_arguments: Mapping[str, Any]
    languages: Languages
    continues: bool | None = None

    @property
    def context(self) -> int | None:
        """The most tokens that the model is meant to see at once."""
        return self.model.max_positions or self.model.trained_positions

    def check(self, prompt: Prompt, *, takes_images: bool = False) -> Checked:
        checked = self._checked(prompt)
        if isinstance(checked, Chat) and checked.pictures and not takes_images:
            raise ValueError(
                "it has an image, which only a prompt to generate from, or before a continuation, can have"
            )
        return checked

    def _checked(self, prompt: Prompt) -> Checked:
        prompt, settings = without_settings(prompt)
        if settings:
            raise ValueError(f"it has the key {next(iter(settings))!r}, and here a prompt takes no settings")
        if isinstance(prompt, Episode):
            own = prompt._chat.arguments
            if other := [name for name, value in self.template_arguments.items() if value != own.get(name)]:
                raise ValueError(f"it is an episode, which keeps the {', '.join(other)} that it was made with")
            if not self.tokenizer.reads_alike(prompt._chat.tokenizer, prompt._chat.tokens):
                raise ValueError("it is an episode of another tokenizer, so pass its messages")
            if self.continues not in (None, prompt._chat.is_continued):
                raise ValueError("it is an episode, whose own tokens say whether its last message goes on")
            return prompt._chat
        is_ids = isinstance(prompt, list | tuple) and bool(prompt) and all(map(is_id, prompt))
        if not (is_ids or isinstance(prompt, str)):
            return Chat.parse(self.tokenizer, prompt, self.template_arguments).continuing(self.continues)
        if given := [name for name, value in self.template_arguments.items() if value is not None]:
            raise ValueError(f"it is not a chat, so there is no template to take {', '.join(given)}")
        return require_unicode(prompt) if isinstance(prompt, str) else list(map(int, cast(Sequence[int], prompt)))

    def encode(self, prompt: Checked) -> list[int]:
        """The ids, without any that would mark the end of a text."""
        if isinstance(prompt, str):
            return self.tokenizer.encode_from_start(prompt)
        return prompt.ids() if isinstance(prompt, Chat) else prompt

    def text(self, prompt: Checked) -> str:
        if isinstance(prompt, str):
            return prompt
        return prompt.text() if isinstance(prompt, Chat) else self.tokenizer.decode(prompt)

    def input_ids(self, prompt: Checked, max_length: int | None = None) -> list[int]:
        """The prompt of a decoder, which is left open, or the source of an encoder-decoder."""
        self.refuse_huge(prompt, max_length)
        if self.model.is_encoder_decoder and isinstance(prompt, str):
            ids = self.languages.source(prompt)
        else:
            ids = self.encode(prompt)
        ids = ids or self.start("it is empty")
        self.require_known(ids, self.model.source_vocab_size)
        token = self.model.image_token_id
        if token is not None and token in ids and not (isinstance(prompt, Chat) and prompt.pictures):
            raise ValueError(f"it holds the image token {self.tokenizer.decode([token])!r}, and has no image")
        self.require_room(len(ids), f"it has {len(ids)} tokens")
        return ids

    def start(self, why: str) -> list[int]:
        """The start token, as a prompt. `why` says what it is needed for."""
        configs = self.config, self.model.generation_config, {"bos_token_id": self.tokenizer.wrapped.bos_token_id}
        for config in configs:
            if (token := config.get("bos_token_id")) is not None:
                return [int(token)]
        raise ValueError(f"{why}, and the model has no start token (bos_token_id) to begin from")

    def refuse_huge(self, prompt: Checked, max_length: int | None = None) -> None:
        """Raises for a text whose start is already far too long, since tokenising all of it could take minutes."""
        limit = self.model.max_positions or max_length
        if limit is None or (prompt.characters if isinstance(prompt, Chat) else len(prompt)) <= _SHORT_TEXT:
            return
        room = f"the model has {limit} positions" if self.model.max_positions else f"the limit is {limit}"
        if isinstance(prompt, list) and len(prompt) > limit:
            raise TooLongError(f"it has {len(prompt)} tokens, and {room}")
        text, size = "" if isinstance(prompt, list) else self.text(prompt), _SHORT_TEXT
        while size < len(text):
            # What follows can change the last tokens of a start, but not half of them.
            if (count := len(self.tokenizer.encode(text[:size]))) > 2 * limit:
                start = f"the first {size:,} of its {len(text):,} characters"
                raise TooLongError(f"{start} make {count} tokens, and {room}")
            size *= 2

    def require_known(self, ids: list[int], vocab_size: int | None = None) -> None:
        vocab_size = vocab_size or self.model.vocab_size
        if not 0 <= (token := min(ids) if min(ids) < 0 else max(ids)) < vocab_size:
            text = f" ({self.tokenizer.decode([token])!r})" if 0 <= token < len(self.tokenizer.wrapped) else ""
            raise ValueError(f"it holds the id {token}{text}, and the model's ids are 0 to {vocab_size - 1}")

    def require_room(self, positions: int, what: str) -> None:
        if self.model.max_positions is not None and positions > self.model.max_positions:
            raise TooLongError(f"{what}, and the model has {self.model.max_positions} positions")
