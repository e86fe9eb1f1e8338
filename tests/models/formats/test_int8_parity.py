import torch
from support import oracle

import jaxgen

LEFT_AS_FLOATS = ("wpe", "positions", "relative_attention", ".gate.", "conv1d", "router", "_bias")


@oracle.architectures("gpt2", "llama", "t5", "mixtral")
def test_int8_equals_transformers_on_the_rounded_weights(name):
    pair = oracle.tiny(name)
    theirs = oracle.load_pair(pair.folder).theirs
    with torch.no_grad():
        for key, weight in theirs.named_parameters():
            if weight.ndim > 1 and not any(part in key for part in LEFT_AS_FLOATS):
                # GPT-2's projections and gpt-oss's experts are transposed, and a convolution's inputs have two axes.
                is_transposed = ".c_" in key or (name == "gpt_oss" and ".experts." in key)
                step = weight.abs().amax(-2 if is_transposed else (1, 2) if ".conv" in key else -1, keepdim=True) / 127
                weight.copy_((weight / step).round() * step)
    ours = jaxgen.load_model(pair.folder, quantize="int8")
    oracle.assert_same_logits(ours, theirs, [[5, 6, 7, 8], [9]], [[10, 11, 12], [13, 14, 15, 16, 17]])
