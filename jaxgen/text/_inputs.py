"""What a given model takes as input."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxgen._model import Model
from jaxgen.text._prompts import Rendered
from jaxgen.text._tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class InputRules:
    """A model, its tokenizer, and the generation config that may name a start token."""

    model: Model
    tokenizer: Tokenizer
    config: Mapping[str, Any]

    @property
    def context(self) -> int | None:
        """The most tokens that the model is meant to see at once."""
        return self.model.max_positions or self.model.trained_positions

    def start(self, why: str) -> list[int]:
        """The start token, as a prompt. `why` says what it is needed for."""
        configs = self.config, self.model.generation_config, {"bos_token_id": self.tokenizer.wrapped.bos_token_id}
        for config in configs:
            if (token := config.get("bos_token_id")) is not None:
                return [int(token)]
        raise ValueError(f"{why}, and the model has no start token (bos_token_id) to begin from")

    def input_ids(self, prompt: Rendered) -> list[int]:
        """The prompt of a decoder, or the source of an encoder-decoder."""
        ids = prompt.encode(self.tokenizer)
        if not ids and not (self.model.is_encoder_decoder and self.tokenizer.suffix):
            ids = self.start("it is empty")
        elif not prompt.is_chat:
            ids += self.tokenizer.suffix
        self.require_known(ids, self.model.source_vocab_size)
        self.require_room(len(ids), f"it has {len(ids)} tokens")
        return ids

    def require_known(self, ids: list[int], vocab_size: int | None = None) -> None:
        if (token := max(ids)) >= (vocab_size := vocab_size or self.model.vocab_size):
            text = self.tokenizer.decode([token])
            raise ValueError(f"it holds the id {token} ({text!r}), and the model's ids are 0 to {vocab_size - 1}")

    def require_room(self, positions: int, what: str) -> None:
        if self.model.max_positions is not None and positions > self.model.max_positions:
            raise ValueError(f"{what}, and the model has {self.model.max_positions} positions")
