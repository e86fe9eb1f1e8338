import numpy as np
import pytest
import torch
from support import oracle, toys

import jaxgen
from jaxgen import decode


@pytest.mark.parametrize("name", oracle.TINY)
def test_int8_equals_transformers_on_the_rounded_weights(name):
    pair = oracle.tiny(name)
    theirs = oracle.load_pair(pair.folder).theirs
    with torch.no_grad():
        for key, weight in theirs.named_parameters():
            if weight.ndim == 2 and not any(table in key for table in ("wpe", "positions", "relative_attention")):
                rows = weight.T if ".c_" in key else weight  # GPT-2 stores its projections transposed.
                step = rows.abs().amax(dim=1, keepdim=True) / 127
                rows.copy_((rows / step).round() * step)
        ids = torch.randint(toys.VOCAB, (2, 7), generator=torch.Generator().manual_seed(0))
        expected = theirs(ids, labels=ids).loss.item()
    scores = decode.score(
        jaxgen.load_model(pair.folder, quantize="int8"), ids, ids if theirs.config.is_encoder_decoder else None
    )
    np.testing.assert_allclose(-scores.logprobs.sum() / scores.mask.sum(), expected, rtol=1e-5)
