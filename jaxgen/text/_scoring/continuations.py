"""Decides which tokens a continuation has after a decoder's prompt."""

import contextlib

from jaxgen._core.sequences import common_length
from jaxgen.text._prompts.chats import Chat, text_of
from jaxgen.text._prompts.episodes import RecordedChat
from jaxgen.text._prompts.intake import Checked, Intake
from jaxgen.text._scoring.batches import Pair


def split(intake: Intake, prompt: Checked, text: str) -> Pair:
    """The tokens that the model is given, and those that it is scored on."""
    if isinstance(prompt, str):
        # Tokenizers join a space to the word after it.
        alone, joint = intake.encode(prompt.rstrip()), intake.encode(prompt + text)
        shared = common_length(alone, joint)
        why = "it merges with its continuation into one token" if alone else "it is empty"
        return Pair(joint[:shared] or intake.start(why), joint[shared:])
    ids = intake.encode(prompt)
    if isinstance(prompt, Chat) and not isinstance(prompt, RecordedChat):
        with contextlib.suppress(ValueError):  # A template may refuse, or drop, an answer that is left open.
            if pair := _as_message(intake, prompt, ids, text):
                return pair
    return Pair(ids, intake.tokenizer.encode_after(ids, text))


def _as_message(intake: Intake, chat: Chat, ids: list[int], text: str) -> Pair | None:
    """The tokens that the template gives the text in the assistant's message.

    There are none if it changes the text, by trimming it or by writing more than a space before it: the scores would
    be those of another answer.
    """
    if chat.is_continued:
        ids = chat.with_last_text(text_of(chat.messages[-1]).rstrip()).ids()
    joint = chat.answered(text).ids()
    shared = common_length(ids, joint)
    written, dropped = intake.tokenizer.decode(joint[shared:]), intake.tokenizer.decode(ids[shared:])
    if chat.is_continued:
        is_kept = intake.tokenizer.decode(joint).endswith(text)
    else:
        is_kept = text in (written, written.lstrip()) and not dropped.strip()
    return Pair(joint[:shared], joint[shared:]) if shared and is_kept else None
