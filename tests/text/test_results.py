import html.parser
import json
import math

import numpy as np
import pytest

from jaxgen.text import GeneratedText, ScoredText


def generated(texts=(" a", " 😀", " c", ""), probabilities=(0.9, 0.5, 0.1, 0.8), lead="", **changes):
    logprobs = [math.log(probability) for probability in probabilities]
    fields = {"score": -1.0, "finish_reason": "stop", "logprobs": logprobs, "token_scores": [-1.0] * len(texts)}
    tokens = list(range(len(texts)))
    return GeneratedText(text=lead + "".join(texts), tokens=tokens, token_texts=list(texts), **fields | changes)


def test_spans_and_totals_follow_from_the_tokens():
    result = generated(lead="Say")
    assert result.spans == [(3, 5), (5, 7), (7, 9), (9, 9)]
    assert result.total_logprob == pytest.approx(math.log(0.036))
    assert result.perplexity == pytest.approx(0.036**-0.25)


@pytest.mark.parametrize(("least", "text", "count"), [(0.95, "Say", 0), (0.6, "Say a", 1), (0.5, "Say a 😀", 2)])
def test_truncate_cuts_before_the_first_doubtful_token(least, text, count):
    cut = generated(lead="Say", logits=np.zeros((4, 3))).truncate(least)
    assert (cut.text, cut.tokens, cut.score, cut.logits.shape) == (text, list(range(count)), -count, (count, 3))
    assert (cut.finish_reason, cut.finished, len(cut.spans)) == ("length", False, count)
    assert cut.total_logprob == pytest.approx(math.log(math.prod([0.9, 0.5][:count])))


def test_truncate_leaves_a_sure_result_alone():
    assert generated().truncate(0.05) == generated().truncate(0) == generated()


@pytest.mark.parametrize("least", [-0.5, 1.5, math.nan])
def test_truncate_takes_a_probability(least):
    with pytest.raises(ValueError, match="min_probability must be a probability"):
        generated().truncate(least)


def test_a_dict_is_strict_json():
    result = generated([" a"], [1.0], score=-math.inf, logits=np.array([[0.5, -np.inf]], np.float32))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict() == {
        "top_tokens": None, "top_texts": None, "top_logprobs": None, "cached_tokens": 0, "hidden": None,
        "text": " a", "score": None, "finished": True, "finish_reason": "stop", "tokens": [0], "token_texts": [" a"],
        "spans": [[0, 2]], "logprobs": [0.0], "token_scores": [-1.0], "total_logprob": 0.0, "perplexity": 1.0,
        "logits": [[0.5, None]], "message": None, "stop_string": None, "prompt_tokens": [],
        "attention": None, "cross_attention": None,
    }  # fmt: skip


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_in_a_notebook_text_stays_text_and_is_shaded_by_doubt():
    texts = ["<script>", "alert(1)</script>", '"><b>&amp;', "{text}"]
    one = generated(texts, lead="<i>")
    for result in (one, ScoredText(one.text, one.tokens, texts, one.logprobs, is_greedy=False)):
        page = Page(result._repr_html_())
        assert page.text == result.text
        assert [tag for tag, _ in page.tags] == ["div"] + ["span"] * 4
        assert [attributes["title"] for _, attributes in page.tags[1:]] == ["p = 0.9", "p = 0.5", "p = 0.1", "p = 0.8"]
        shades = [float(attributes["style"].rstrip(")").split()[-1]) for _, attributes in page.tags[1:]]
        assert np.argsort(shades).tolist() == [0, 3, 1, 2]
