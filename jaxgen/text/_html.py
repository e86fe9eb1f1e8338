"""Shows tokens in a notebook."""

import html
import math
from collections.abc import Sequence

# Notebooks typeset whatever stands between dollar signs, unless an element has one of these classes.
_BLOCK = '<div class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap; font-family: monospace">{}</div>'
_TOKEN = '<span title="p = {probability:.3g}" style="background: rgba(255, 110, 0, {doubt:.2f})">{text}</span>'


def shaded(lead: str, token_texts: Sequence[str], logprobs: Sequence[float]) -> str:
    """The less likely a token, the darker its background. Its probability shows under the pointer."""
    tokens = (
        _TOKEN.format(probability=probability, doubt=0.6 * (1 - probability), text=html.escape(text))
        for text, probability in zip(token_texts, map(math.exp, logprobs), strict=True)
    )
    return _BLOCK.format(html.escape(lead) + "".join(tokens))
