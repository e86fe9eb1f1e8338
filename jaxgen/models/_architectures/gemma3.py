"""Gemma 3: Gemma 2 with norms on queries and keys in place of their cap, and one RoPE for each kind of layer."""

import math

from jaxgen.models._architectures import gemma2, siglip
from jaxgen.models._architectures.architecture import (
    FULL,
    LLAVA_IGNORED,
    LLAVA_RENAMES,
    SLIDING,
    Config,
    Multimodal,
    Vision,
    layer_type,
    text_config,
)
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Norm
from jaxgen.models._layers.rotary import Rotary, rotary_of_kind
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._layers.vision.siglip import PooledSiglip


class Gemma3(gemma2.Gemma2):
    def attention_cap(self) -> None:
        return None

    def head_norms(self, at: str) -> tuple[Norm, Norm]:
        return self.norm(f"{at}.q_norm", self.head_size), self.norm(f"{at}.k_norm", self.head_size)

    def kind(self, index: int) -> str:
        return layer_type(self.config, index, SLIDING if (index + 1) % self.config["sliding_window_pattern"] else FULL)

    def rotary(self, index: int) -> Rotary:
        config = self.config
        older = {FULL: (config["rope_theta"], config["rope_scaling"]), SLIDING: (config["rope_local_base_freq"], {})}
        return rotary_of_kind(config, self.head_size, self.kind(index), older)


def _text_config(config: Config) -> Config:
    # transformers' multimodal class does not cap its logits.
    return {**text_config(config, "gemma3_text", tied=True), "final_logit_softcapping": None}


def _encoder(config: Config, text: Config, model: Transformer) -> PooledSiglip:
    width, root = config["hidden_size"], "model.multi_modal_projector"
    if not (pool := config["image_size"] // config["patch_size"] // math.isqrt(config["mm_tokens_per_image"])):
        raise ValueError("mm_tokens_per_image in config.json is more than the patches of an image")
    return PooledSiglip(*siglip.parts(config, "model.vision_tower")).with_projector(
        pool,
        Norm(f"{root}.mm_soft_emb_norm", width, config["layer_norm_eps"], rms=True, from_one=True),
        Stored(((f"{root}.mm_input_projection_weight", text["hidden_size"]),), width, transposed=True),
    )


MULTIMODAL = Multimodal(
    _text_config,
    Vision(
        _encoder,
        siglip.DEFAULTS,
        {"image_token_id": 262144, "mm_tokens_per_image": 256},
        tensors="vision_tower|multi_modal_projector",
        aliases={"image_token_index": "image_token_id"},
        renames={r"(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower."},
        unused=r"model\.vision_tower\.head\.",
        when_saved=lambda config: {**config, "vision_config": {**config["vision_config"], "vision_use_head": False}},
    ),
)

ARCHITECTURE = gemma2.ARCHITECTURE.descendant(
    Gemma3.build,
    {
        "final_logit_softcapping": 0.0,
        # The text config of a multimodal checkpoint leaves out even the sizes that have their default.
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "vocab_size": 262208,
    },
    sizes=(),
    renames=LLAVA_RENAMES,
    ignored=LLAVA_IGNORED,
)
