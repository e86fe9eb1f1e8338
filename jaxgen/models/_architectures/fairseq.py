"""The block of the models that came from fairseq and its relatives, which all name its tensors alike."""

from jaxgen.models._architectures.architecture import head_size
from jaxgen.models._layers.attention import CrossAttention, SelfAttention
from jaxgen.models._layers.basic import FeedForward, Linear, Norm
from jaxgen.models._layers.block import Block

EPSILON = 1e-5


def block(
    at: str,
    width: int,
    heads: int,
    inner: int,
    activation: str,
    *,
    norm_first: bool = False,
    cross: bool = False,
    bias: bool = True,
    key_bias: bool = True,
    affine: bool = True,
) -> Block:
    def norm(name: str) -> Norm:
        return Norm(f"{at}.{name}_layer_norm", width, EPSILON, affine=affine)

    def linear(layer: str, *names: str) -> Linear:
        parts = [(f"{at}.{layer}.{name}_proj", width) for name in names]
        biases = [bias and (key_bias or name != "k") for name in names]
        return Linear(parts, width, bias=biases, groups=heads if len(parts) > 1 else 1)

    size = head_size(width, heads)
    attention = SelfAttention(linear("self_attn", "q", "k", "v"), linear("self_attn", "out"), size)
    feed_forward = FeedForward([f"{at}.fc1"], f"{at}.fc2", width, inner, activation, bias=bias)
    cross_attention = None
    if cross:
        query, kv, out = linear("encoder_attn", "q"), linear("encoder_attn", "k", "v"), linear("encoder_attn", "out")
        cross_attention = norm("encoder_attn"), CrossAttention(query, kv, out, size)
    return Block((norm("self_attn"), attention), (norm("final"), feed_forward), cross_attention, norm_first=norm_first)
