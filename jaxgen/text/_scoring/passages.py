"""Scores given text: a continuation of a prompt, or a whole text by a sliding window."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence

from jaxgen._core.arguments import whole_number
from jaxgen._core.progress import progress_bar
from jaxgen._protocols.model import Model
from jaxgen.decode._engine.pool import KeptPool
from jaxgen.text._prompts.chats import Chat, require_unicode
from jaxgen.text._prompts.forms import Prompt, blame, each_prompt
from jaxgen.text._prompts.intake import Checked, Intake
from jaxgen.text._results import ScoredText
from jaxgen.text._scoring.batches import CALL_OVERHEAD, Pair, PairScores, score_pairs
from jaxgen.text._scoring.continuations import split
from jaxgen.text._shared_starts import can_share, shared_starts
from jaxgen.text._tokens.detokenize import texts_in_place, token_texts


@dataclasses.dataclass(frozen=True)
class Passage:
    """A text that is ready to score.

    Attributes:
        pairs: Their targets, joined, are the tokens to score.
        context: The tokens that the text goes on from; none if it is a text of its own.
        lead: A token before them that is shown, but has no score.
        start_token: What an encoder-decoder's output starts from, if it is not the model's own.
    """

    pairs: list[Pair]
    context: Sequence[int] = ()
    lead: Sequence[int] = ()
    start_token: int | None = None


def passages(
    intake: Intake, prompts: object, continuations: object, window: int | None, stride: int | None
) -> list[Passage]:
    """Checks every text, and encodes it."""
    each, is_one_prompt = each_prompt(prompts)
    made = []
    if continuations is None:
        sizes = _window(intake, window, stride)
        for index, prompt in enumerate(each):
            with blame(index):
                made.append(_whole_text(intake, intake.check(prompt), sizes))
        return _cut_at_shared_starts(intake.model, made)
    if window is not None or stride is not None:
        raise ValueError("window and stride are for texts by themselves, not for continuations")
    checked: dict[int, Checked] = {}  # By identity, so that a prompt's images are read once for all its continuations.
    for index, (prompt, text) in enumerate(_matched(list(each), is_one_prompt, continuations)):
        with blame(index):
            if id(prompt) not in checked:
                checked[id(prompt)] = intake.check(prompt, takes_images=True)
            made.append(_continuation(intake, checked[id(prompt)], text))
    return made


def score_passages(
    intake: Intake,
    texts: Sequence[Passage],
    kept: KeptPool | None,
    batch_size: int,
    top_logprobs: int | None,
    progress: bool,
) -> list[ScoredText]:
    # A pair that occurs more than once, such as the start of several texts, is scored once.
    pairs = {_key(pair): pair for passage in texts for pair in passage.pairs}
    keys, counts = list(pairs), [len(pair.targets) for pair in pairs.values()]
    arguments: dict[str, object] = {"top_logprobs": top_logprobs}
    if texts and texts[0].start_token is not None:
        arguments["generation_config"] = {"decoder_start_token_id": texts[0].start_token}

    scores = {}
    with progress_bar(progress, sum(counts), "token") as bar:
        for index, scored in score_pairs(intake.model, list(pairs.values()), batch_size, kept, **arguments):
            scores[keys[index]] = scored
            bar.update(counts[index])
    return [_scored(intake, passage, [scores[_key(pair)] for pair in passage.pairs]) for passage in texts]


def _key(pair: Pair) -> Hashable:
    return tuple(pair.context), tuple(pair.targets), pair.chat and pair.chat.pictures


def _cut_at_shared_starts(model: Model, texts: list[Passage]) -> list[Passage]:
    """A start that whole texts share has scores too. As a pair of its own, it is scored once for all of them."""
    rows, cut = [[*text.pairs[0].context, *text.pairs[0].targets] for text in texts], []
    if not can_share(model, max(map(len, rows), default=0)):
        return texts
    for text, row, starts in zip(texts, rows, shared_starts(rows, CALL_OVERHEAD), strict=True):
        parts = [Pair(row[:begin], row[begin:end]) for begin, end in itertools.pairwise(sorted({1, *starts, len(row)}))]
        cut.append(dataclasses.replace(text, pairs=parts + text.pairs[1:]))
    return cut


def _matched(prompts: list[Prompt], is_one_prompt: bool, continuations: object) -> Iterable[tuple[Prompt, object]]:
    texts = list(each_prompt(continuations, "continuations")[0])
    if is_one_prompt or isinstance(continuations, str):
        return itertools.product(prompts, texts)
    if len(prompts) != len(texts):
        raise ValueError(f"there are {len(texts)} continuations for {len(prompts)} prompts: pass one each")
    return zip(prompts, texts, strict=True)


def _continuation(intake: Intake, prompt: Checked, text: object) -> Passage:
    """A text to score after a prompt, or as the output for a source."""
    if not isinstance(text, str):
        raise ValueError(f"its continuation must be a string, got {text!r:.60}")
    intake.refuse_huge(require_unicode(text))
    if intake.model.is_encoder_decoder:
        start_token, targets = intake.languages.target(text)
        passage, before = Passage([Pair(intake.input_ids(prompt), targets)], start_token=start_token), 1
    else:
        if not text:
            raise ValueError("its continuation is empty, so there is nothing to score")
        intake.refuse_huge(prompt)
        context, targets, _ = split(intake, prompt, text)
        intake.require_known(context)
        # An answer is a text of its own, unless it would then lose a space that the caller wrote.
        is_answer = isinstance(prompt, Chat) and not prompt.is_continued and intake.tokenizer.decode(targets) == text
        chat = prompt if isinstance(prompt, Chat) and prompt.pictures else None
        passage, before = Passage([Pair(context, targets, chat)], () if is_answer else context), len(context)
    if not targets:
        raise ValueError(f"its continuation {text!r} has no tokens to score")
    intake.require_known(targets)
    # The last token is only predicted, so it takes no position.
    intake.require_room(before + len(targets) - 1, f"with its continuation it has {before + len(targets)} tokens")
    return passage


def _window(intake: Intake, window: int | None, stride: int | None) -> tuple[int, int] | None:
    """The checked size of the window and of its steps. `None` where the model has no limit."""
    if intake.model.is_encoder_decoder:
        raise ValueError("an encoder-decoder scores a text only given its source: pass prompts and continuations")
    window = intake.context if window is None else whole_number("window", window, 2)
    if window is None:
        if stride is not None:
            raise ValueError("stride needs a window, and this model states no context: pass window too")
        return None
    intake.require_room(window, f"window is {window}")
    stride = window // 2 if stride is None else whole_number("stride", stride, 1)
    if stride > window:
        raise ValueError(f"stride ({stride}) must be at most the window ({window}), or tokens would be passed over")
    # Each window must begin with a token that has no score in it: a start token, or one that the last window scored.
    return window, min(stride, window - 1)


def _whole_text(intake: Intake, text: Checked, sizes: tuple[int, int] | None) -> Passage:
    """A text whose tokens, but for the first, are each scored once, in the first window that holds them."""
    ids = intake.encode(text)
    if len(ids) < 2:
        raise ValueError(
            f"it has {'one token' if ids else 'no tokens'}, and a text's first token has no score; "
            "score it as the continuation of a prompt, which may be empty"
        )
    intake.require_known(ids)
    # A model that was trained with a start token predicts far worse without one, so it opens every window.
    has_start = ids[:1] == intake.tokenizer.prefix[:1]
    (window, stride), pairs, first, scored = sizes or (len(ids), len(ids)), [], 0, 1
    while scored < len(ids):
        pairs.append(Pair([ids[0 if has_start else first], *ids[first + 1 : scored]], ids[scored : first + window]))
        first, scored = first + stride, first + window
    return Passage(pairs, lead=() if has_start else ids[:1])


def _scored(intake: Intake, passage: Passage, scores: list[PairScores]) -> ScoredText:
    tokens = [token for pair in passage.pairs for token in pair.targets]
    texts, before = (
        token_texts(intake.tokenizer, [*passage.lead, *tokens], passage.context),
        [*passage.context, *passage.lead],
    )
    top_tokens = [row for part in scores for row in part.top_tokens or ()]
    return ScoredText(
        text="".join(texts),
        tokens=tokens,
        token_texts=texts[len(passage.lead) :],
        logprobs=[logprob for part in scores for logprob in part.logprobs],
        is_greedy=all(part.is_greedy for part in scores),
        top_tokens=top_tokens or None,
        top_texts=texts_in_place(intake.tokenizer, top_tokens, tokens, before) if top_tokens else None,
        top_logprobs=[row for part in scores for row in part.top_logprobs or ()] or None,
        ranks=[rank for part in scores for rank in part.ranks or ()] or None,
    )
