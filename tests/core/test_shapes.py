"""The lane that checks shapes must be able to fail."""

import jaxtyping
import numpy as np
import pytest
from jaxtyping import Array, Float
from support.compiled.shapes import checked


@jaxtyping.jaxtyped(typechecker=checked)
def repeated(x: Float[Array, " n"], times: int) -> tuple[Float[Array, " n"] | None, int]:
    return x.repeat(times), times


def test_a_right_call_passes():
    assert repeated(np.ones(2), 1)[0].shape == (2,)


@pytest.mark.parametrize(("x", "times"), [(np.ones((2, 1)), 1), (np.ones(2, int), 1), (np.ones(2), 2)])
def test_a_wrong_rank_dtype_or_result_is_noticed(x, times):
    with pytest.raises(jaxtyping.TypeCheckError):
        repeated(x, times)
