import jax
import numpy as np
from support import toys

from jaxgen import decode


def test_two_turns_with_one_key_use_the_same_random_numbers():
    """Every token is equally likely here, so the tokens show the random numbers alone."""
    model, key = toys.trigram(np.zeros((16, 16, 16), np.float32)), jax.random.key(0)
    options = {"max_new_tokens": 8, "strategy": decode.Sample()}
    first = decode.generate(model, [[5, 6]], key=key, return_prefix=True, **options)
    same, fresh = (
        decode.generate(model, [[7]], prefix=first.prefix, key=key, **options)
        for key in (key, jax.random.fold_in(key, 1))
    )
    assert same.tolist() == first.tolist() != fresh.tolist()
