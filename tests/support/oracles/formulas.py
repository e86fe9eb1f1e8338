"""The built-in transforms for one row, in plain NumPy and float64, written from their formulas."""

import dataclasses

import numpy as np
from scipy.special import entr, logsumexp, softmax


@dataclasses.dataclass(frozen=True)
class History:
    """One unpadded hypothesis."""

    prompt: list
    generated: list
    source: list
    remaining: int
    ends: tuple

    @property
    def tokens(self):
        return self.prompt + self.generated


def _only(logits, ids):
    return np.where(np.isin(np.arange(len(logits)), list(ids)), logits, -np.inf)


def _without(logits, ids):
    return _only(logits, set(range(len(logits))) - set(ids))


def _likeliest(logits, count):
    return _only(logits, np.argsort(-logits)[:count])


def _scaled(logits, ids, penalty):
    scaled = np.where(logits < 0, logits * penalty, logits / penalty)
    return np.where(np.isin(np.arange(len(logits)), ids), scaled, logits)


def _ends_with(tokens, tail):
    return len(tail) <= len(tokens) and tokens[len(tokens) - len(tail) :] == list(tail)


def _completions(text, tokens, n):
    ngrams = [text[start : start + n] for start in range(len(text) - n + 1)] if n else []
    return [ngram[-1] for ngram in ngrams if _ends_with(tokens, ngram[:-1])]


def temperature(logits, history, t):
    return logits / t if t else _likeliest(logits, 1)


def top_k(logits, history, k):
    return _likeliest(logits, k or len(logits))


def top_p(logits, history, p):
    return _likeliest(logits, 1 + np.sum(np.cumsum(-np.sort(-softmax(logits))) < p)) if p < 1 else logits


def min_p(logits, history, p):
    return _likeliest(logits, np.sum(softmax(logits) >= p * softmax(logits).max()))


def epsilon(logits, history, cutoff):
    return _likeliest(logits, max(1, np.sum(softmax(logits) >= cutoff)))


def eta(logits, history, cutoff):
    return epsilon(logits, history, min(cutoff, np.sqrt(cutoff) * np.exp(-entr(softmax(logits)).sum())))


def top_h(logits, history, share):
    terms = entr(softmax(-np.sort(-logits)[:100]))
    return _likeliest(logits, max(1, np.sum(np.cumsum(terms) <= share * terms.sum())))


def typical(logits, history, mass):
    order = np.argsort(np.abs(logsumexp(logits) - logits - entr(softmax(logits)).sum()))
    return _only(logits, order[: 1 + np.sum(np.cumsum(softmax(logits)[order]) < mass)]) if mass < 1 else logits


def repetition_penalty(logits, history, penalty):
    return _scaled(logits, history.tokens, penalty)


def source_repetition_penalty(logits, history, penalty):
    return _scaled(logits, history.source, 1 / penalty)


def presence_penalty(logits, history, penalty):
    return logits - penalty * np.isin(np.arange(len(logits)), history.generated)


def frequency_penalty(logits, history, penalty):
    return logits - penalty * np.bincount(np.array(history.generated, int), minlength=len(logits))


def no_repeat_ngram(logits, history, n):
    return _without(logits, _completions(history.tokens, history.tokens, n))


def source_no_repeat_ngram(logits, history, n):
    return _without(logits, _completions(history.source, history.tokens, n))


def bad_words(logits, history, words):
    words = [word for word in words if len(word) > 1 or word[0] not in history.ends]
    return _without(logits, [word[-1] for word in words if _ends_with(history.tokens, word[:-1])])


def sequence_bias(logits, history, biases):
    logits = logits.copy()
    for (*start, last), bias in biases.items():
        logits[last] += bias if _ends_with(history.tokens, start) else 0
    return logits


def suppress_tokens(logits, history, ids):
    return _without(logits, ids)


def suppress_at_start(logits, history, ids):
    return logits if history.generated else _without(logits, ids)


def allow_tokens(logits, history, ids):
    return _only(logits, ids)


def min_new_tokens(logits, history, minimum):
    return _without(logits, history.ends) if len(history.generated) < minimum else logits


def min_length(logits, history, minimum):
    return _without(logits, history.ends) if len(history.tokens) < minimum else logits


def force_first(logits, history, token):
    return _only(np.zeros_like(logits), [token]) if len(history.tokens) == 1 else logits


def force_last(logits, history, ids):
    return _only(np.zeros_like(logits), ids) if history.remaining == 1 else logits


def exponential_length_decay(logits, history, pair):
    logits, (start, factor) = logits.copy(), pair
    for end in history.ends:
        if np.isfinite(logits[end]):
            logits[end] += abs(logits[end]) * (factor ** max(len(history.generated) - start, 0) - 1)
    return logits


def renormalize(logits, history):
    return logits - logsumexp(logits)


def remove_invalid(logits, history):
    most = np.finfo(np.float32).max
    return np.where(np.isnan(logits), 0, np.clip(logits, -most, most))


def top_n_sigma(logits, history, n):
    return np.where(logits >= logits.max() - n * logits[np.isfinite(logits)].std(), logits, -np.inf)


def p_less(logits, history):
    p = softmax(logits)
    return np.where((p >= (p**2).sum()) | (p == p.max()), logits, -np.inf)


def xtc(logits, threshold):
    """Where it applies."""
    top = logits[(softmax(logits) >= threshold) & np.isfinite(logits)]
    return np.where(logits > top.min(initial=np.inf), -np.inf, logits)


def dry(logits, history, multiplier, base=1.75, allowed_length=2, breakers=()):
    tokens, longest = history.tokens, {}
    for place, token in enumerate(tokens):
        for n in range(allowed_length, place + 1):
            repeat = tokens[place - n : place]
            if _ends_with(tokens, repeat) and not {token, *repeat} & set(breakers):
                longest[token] = max(longest.get(token, 0), n)
    penalties = [
        multiplier * base ** (longest[id] - allowed_length) if id in longest else 0 for id in range(len(logits))
    ]
    return logits - penalties
