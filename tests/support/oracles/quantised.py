"""Checkpoints in each published format, with what the format's own package or transformers decodes them to."""

import copy
import math

import safetensors.torch
import torch
import transformers

from support import oracle
from support.checkpoints import WEIGHTS, edit_json


def rewritten(theirs, folder, settings, encode, ends=("proj", "_mqa", "_qkv", "_z")):
    """Saves a model with the modules that end so encoded, and returns the model with their decoded weights.

    `encode(weight)` gives the module's tensors and the decoded weight.
    """
    theirs.save_pretrained(folder)
    tensors, decoded = safetensors.torch.load_file(folder / WEIGHTS), {}
    for module in [name.removesuffix(".weight") for name in tensors]:
        if module.endswith(ends):
            held, decoded[f"{module}.weight"] = encode(tensors.pop(f"{module}.weight"))
            tensors |= {f"{module}.{end}": tensor.clone().contiguous() for end, tensor in held.items()}
    assert decoded
    safetensors.torch.save_file(safetensors.torch.load_file(folder / WEIGHTS) | decoded, folder / WEIGHTS)
    expected = copy.deepcopy(type(theirs).from_pretrained(folder, attn_implementation="eager"))
    _write(folder, tensors, settings)
    return expected


def _write(folder, tensors, settings):
    (folder / WEIGHTS).unlink()
    safetensors.torch.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)


def mxfp4(folder):
    kind, settings = oracle.TINY["gpt_oss"]
    oracle.random_reference(kind, settings | {"intermediate_size": 64}).save_pretrained(folder)
    tensors, generator = safetensors.torch.load_file(folder / WEIGHTS), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"generator": generator, "dtype": torch.uint8}
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(122, 125, shape, **options)
    _write(folder, tensors, {"quant_method": "mxfp4"})
    return _dequantised(folder, transformers.Mxfp4Config(dequantize=True))


def _dequantised(folder, settings):
    options = {"quantization_config": settings, "dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()


def fp8(folder, name="deepseek_v3", block=(4, 8)):
    """transformers is the oracle only for whole blocks, since it decodes no others."""

    def encode(weight):
        height, width = block or weight.shape
        grid = math.ceil(len(weight) / height), math.ceil(weight.shape[1] / width)
        scales = 0.004 + 0.01 * torch.rand(grid, generator=torch.Generator().manual_seed(0))
        each = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        own = (
            {"weight_scale_inv": scales}
            if block
            else {"weight_scale_inv": scales[0, 0], "activation_scale": each[0, 0]}
        )
        return {"weight": codes, **own}, codes.float() * each

    settings = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "activation_scheme": "dynamic" if block else "static",
    }
    expected = rewritten(oracle.tiny(name).theirs, folder, settings, encode)
    return _dequantised(folder, transformers.FineGrainedFP8Config(dequantize=True)) if block == (4, 8) else expected


def compressed_tensors(folder, name="llama", **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = quantization.QuantizationArgs(**{"num_bits": 4, "group_size": 16, **weights})
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)

    def encode(weight):
        groups = weight.reshape(len(weight), -1, weights.group_size or weight.shape[1])
        scales, points = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
        given = {"weight": weight, "weight_scale": scales, "weight_zero_point": points}
        held = PackedQuantizationCompressor.compress(given, scheme)
        return held, PackedQuantizationCompressor.decompress(held, scheme)["weight"].contiguous()

    settings = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    return rewritten(oracle.tiny(name).theirs, folder, settings.model_dump(mode="json"), encode)


def nf4(folder, name="llama", nested=True, **options):
    from bitsandbytes import functional

    def encode(weight):
        codes, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
        held = {f"weight.{end}": tensor for end, tensor in state.as_dict(packed=True).items()}
        return {"weight": codes, **held}, functional.dequantize_4bit(codes, state)

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    return rewritten(oracle.tiny(name).theirs, folder, settings, encode, **options)
