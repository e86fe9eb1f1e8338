"""mBART: BART with pre-norm blocks, and a norm after the last layer."""

import functools

from jaxgen.models._architectures import bart

ARCHITECTURE = bart.ARCHITECTURE.descendant(
    functools.partial(bart.build, norm_first=True), {"bos_token_id": 0, "decoder_start_token_id": None}
)
