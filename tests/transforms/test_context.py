import jax
import numpy as np
import pytest
from support.transform_cases import call

from jaxgen import transforms as tx

from_tokens = jax.jit(tx.Context.from_tokens)


def test_padding_on_either_side_is_closed_up():
    ids, mask = np.array([[99, 99, 4, 5], [6, -1, -1, -1]]), np.array([[0, 0, 1, 1], [1, 0, 0, 0]])
    context = jax.device_get(from_tokens(ids, mask, source=ids, source_mask=mask))
    assert context.tokens.tolist() == context.source.tolist() == [[4, 5, 0, 0], [6, 0, 0, 0]]
    assert context.mask.tolist() == context.source_mask.tolist() == [[1, 1, 0, 0], [1, 0, 0, 0]]
    assert context.length.tolist() == [2, 1]
    assert context.last_token.tolist() == [5, 6]
    assert context.num_generated.tolist() == [0, 0]


def test_counts_per_prompt_lie_along_the_leading_axis():
    context = from_tokens(np.ones((2, 2, 5), int), num_generated=np.array([1, 3]))
    assert context.num_generated.tolist() == [[1, 1], [3, 3]]


def test_repetition_penalty_can_skip_the_first_real_tokens():
    context = from_tokens(np.array([[3, 0, 1, 2]] * 2), np.array([0, 1, 1, 1]))
    result = call(tx.repetition_penalty(2.0, prompt_ignore_length=[1, 2]), np.ones((2, 4), np.float32), context)
    assert result.tolist() == [[1, 0.5, 0.5, 1], [1, 1, 0.5, 1]]


@pytest.mark.parametrize("tokens", [[0.5], [], 3])
def test_tokens_must_be_rows_of_ids(tokens):
    with pytest.raises(TypeError, match="tokens must be rows of one or more integer ids"):
        tx.Context.from_tokens(tokens)


@pytest.mark.parametrize("context", [None, np.array([[1, 2]])])
def test_a_transform_that_reads_the_history_asks_for_a_context(context):
    with pytest.raises(TypeError, match=r"Context\.from_tokens"):
        tx.no_repeat_ngram(2)(np.zeros((1, 4)), context)


@pytest.mark.parametrize("rows", [(3,), (3, 2), (6,)])
def test_a_context_for_other_rows_is_refused(rows):
    with pytest.raises(ValueError, match=r"does not fit logits of shape \(2, 3, 4\)"):
        jax.eval_shape(lambda: tx.min_length(2)(np.zeros((2, 3, 4)), tx.Context.from_tokens(np.ones((*rows, 5), int))))
