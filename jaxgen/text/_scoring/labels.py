"""Runs a model's classification head on whole texts and chats."""

import numpy as np

from jaxgen import decode
from jaxgen._core.buckets import power_of_two
from jaxgen._core.progress import progress_bar
from jaxgen.decode._scoring.classify import checked_classifier
from jaxgen.text._prompts.chats import Chat
from jaxgen.text._prompts.forms import Prompt, blame, each_prompt
from jaxgen.text._prompts.intake import Intake
from jaxgen.text._scoring.batches import TOKENS_PER_BATCH, after_shared_starts


def classify_texts(intake: Intake, prompts: object, batch_size: int, progress: bool) -> np.ndarray:
    model = checked_classifier(intake.model)
    rows = [_whole_ids(intake, index, prompt) for index, prompt in enumerate(each_prompt(prompts)[0])]
    for row in rows:  # So that no row's last token that counts is inside a shared start.
        while len(row) > 1 and row[-1] == model.label_pad_token_id:
            row.pop()
    outputs = np.empty((len(rows), len(model.label_names or ())), np.float32)
    with progress_bar(progress, len(rows), "prompt") as bar:
        for prefix, start, indices in after_shared_starts(model, rows):
            # The longest go first, so that a batch that is too large for the memory fails early.
            waiting = sorted(indices, key=lambda index: -len(rows[index]))
            while waiting:
                size = min(batch_size, max(1, TOKENS_PER_BATCH // power_of_two(len(rows[waiting[0]]))))
                batch, waiting = waiting[:size], waiting[size:]
                outputs[batch] = decode.classify(model, [rows[index][start:] for index in batch], prefix=prefix)
                bar.update(len(batch))
    return outputs


def _whole_ids(intake: Intake, index: int, prompt: Prompt) -> list[int]:
    """The ids of a text that is over, with all that the tokenizer or the chat template puts at its end."""
    with blame(index):
        intake.refuse_huge(text := intake.check(prompt))
        if isinstance(text, Chat):
            return intake.input_ids(text.closed_ids())
        return intake.input_ids(intake.encode(text) + intake.tokenizer.suffix * isinstance(text, str))
