"""Writes checkpoints, whole and damaged, with no PyTorch."""

import json

import jax
import numpy as np
import safetensors.numpy

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """Replaces the dict of tensors by `edit` of it."""
    tensors = edit(safetensors.numpy.load_file(folder / WEIGHTS))
    safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def shard(folder):
    """Deals the tensors out to two shards, so that the parts of a fused weight end up in both."""
    tensors = safetensors.numpy.load_file(folder / WEIGHTS)
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        safetensors.numpy.save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / WEIGHTS).unlink()


def tuned(model):
    """The model with every number changed, as by training."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda w: jax.device_put((np.asarray(w) + rng.normal(0, 0.1, w.shape)).astype(w.dtype)), model)


def assert_same_weights(actual, expected):
    for (path, one), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), err_msg=str(path), strict=True)
