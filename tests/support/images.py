"""Tiny checkpoints that see, and prompts with random images in the forms that their processors give."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import jaxgen
from support.oracle import IMAGE, TOWERS, Pair, random_multimodal

SEEING = [name for name in TOWERS if name not in ("mistral3", "gemma4_unified")]


@functools.cache
def seeing(name):
    folder = Path(tempfile.mkdtemp(prefix=f"jaxgen-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (theirs := random_multimodal(name)).save_pretrained(folder)
    return Pair(jaxgen.load_model(folder, vision=True), theirs, folder)


def image(name, seed):
    """The arrays of one image, whose shape depends on the seed where the family allows, and its number of tokens."""
    rng, (rows, columns) = np.random.default_rng(seed), [(2, 3), (3, 1), (1, 2)][seed % 3]

    def pixels(*shape):
        return rng.random(shape, np.float32)

    if name == "gemma3":
        return {"pixel_values": pixels(1, 3, 24, 24)}, 9
    if name == "gemma4":
        places = np.full((1, 54, 2), -1)
        places[0, : 9 * rows * columns] = np.argwhere(np.ones((3 * rows, 3 * columns)))[:, ::-1]
        return {"pixel_values": pixels(1, 54, 48), "image_position_ids": places}, rows * columns
    if name.startswith("qwen"):
        grid = np.array([[1, 2 * rows, 2 * columns]])
        return {"pixel_values": pixels(grid.prod(), 96), "image_grid_thw": grid}, rows * columns
    mask = np.zeros((1, 1, 24, 24), bool)
    mask[..., : 8 * rows - 5, : 8 * columns] = True
    return {"pixel_values": pixels(1, 1, 3, 24, 24), "pixel_attention_mask": mask}, 9


def prompt(name, *parts):
    """The ids and the images of a prompt. A part is a list of ids, or the seed of an image."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, int):
            arrays, count = image(name, part)
            images.append(arrays)
        ids += [IMAGE] * count if isinstance(part, int) else part
    return ids, images


def joined(images):
    """Several images as one dict."""
    return {name: np.concatenate([each[name] for each in images]) for name in images[0]} if images else {}


def their_inputs(theirs, ids, images, new=()):
    """What transformers takes for a prompt that is followed by `new` tokens of text."""
    name, arrays = theirs.config.model_type, {"input_ids": [[*ids, *new]], "attention_mask": [[1] * len([*ids, *new])]}
    if images and name not in ("idefics3", "smolvlm"):
        types = [[int(token == IMAGE) for token in ids] + [0] * len(new)]
        arrays["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = types
    if hasattr(theirs.model, "rope_deltas"):
        theirs.model.rope_deltas = None  # It would keep those of the last prompt.
    return {key: torch.tensor(value) for key, value in (arrays | joined(images)).items()}


@torch.no_grad()
def their_logprobs(theirs, ids, images, new):
    """The log-probability of every token but the first."""
    logprobs = theirs(**their_inputs(theirs, ids, images, new)).logits[0].log_softmax(-1).numpy()
    return logprobs[np.arange(len(logprobs) - 1), [*ids, *new][1:]]
