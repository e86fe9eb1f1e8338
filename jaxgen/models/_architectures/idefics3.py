"""Idefics3 and SmolVLM: a text model of any family, usually Llama, behind SigLIP on tiles."""

from jaxgen.models._architectures import siglip
from jaxgen.models._architectures.architecture import Config, Multimodal, Vision, text_config
from jaxgen.models._layers.basic import Linear
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._layers.vision.siglip import TiledSiglip


def _text_config(config: Config) -> Config:
    inner = config.get("text_config")
    return text_config(config, inner.get("model_type", "llama") if isinstance(inner, dict) else "llama", tied=False)


def _encoder(config: Config, text: Config, model: Transformer) -> TiledSiglip:
    factor = config["scale_factor"]
    projection = [("model.connector.modality_projection.proj", text["hidden_size"])]
    return TiledSiglip(*siglip.parts(config, "model.vision_model")).with_projector(
        factor, Linear(projection, config["hidden_size"] * factor**2, bias=False)
    )


MULTIMODAL = Multimodal(
    _text_config,
    Vision(
        _encoder,
        siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
        {"image_token_id": 128257, "scale_factor": 2},
        tensors="vision_model|connector",
    ),
    text_prefix="model.text_model.",
)
