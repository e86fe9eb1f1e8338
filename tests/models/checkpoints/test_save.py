"""Saving over an earlier checkpoint, and failing to."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import safetensors.numpy
from support import toys
from support.checkpoints import WEIGHTS, assert_same_weights, shard, tuned

from jaxgen import load_model, save_model
from jaxgen.models._checkpoints import writing


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_model_may_be_saved_over_the_checkpoint_it_came_from(dtype, tmp_path):
    save_model(original := toys.transformer("t5", dtype=dtype), folder := tmp_path / "new" / "folder")
    loaded = load_model(folder, dtype=dtype)
    save_model(newer := tuned(loaded), folder)
    assert_same_weights(load_model(folder, dtype=dtype), newer)
    assert_same_weights(loaded, original)


def test_saving_replaces_earlier_shards_and_keeps_other_files(tmp_path):
    save_model(toys.transformer(), tmp_path)
    shard(tmp_path)
    for other in ("tokenizer.json", "adapter.safetensors"):
        (tmp_path / other).write_text("mine")
    save_model(newer := tuned(toys.transformer()), tmp_path)
    assert_same_weights(load_model(tmp_path), newer)
    kept = {"tokenizer.json", "adapter.safetensors"}
    assert contents(tmp_path).keys() == {"config.json", "generation_config.json", WEIGHTS, *kept}


def disk_full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def half_written(tensors, path, **options):
    Path(path).write_bytes(b"half")
    disk_full()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "failure",
    [(safetensors.numpy, "save_file", half_written), (Path, "write_text", disk_full), (os, "fsync", disk_full)],
    ids=["weights", "config", "flush"],
)
def test_a_failed_write_leaves_the_earlier_checkpoint_whole(failure, sharded, tmp_path, monkeypatch):
    save_model(toys.transformer("llama"), tmp_path)
    if sharded:
        shard(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(*failure)
    with pytest.raises(OSError, match="No space left"):
        save_model(toys.transformer("gpt2"), tmp_path)
    assert contents(tmp_path) == before


def test_an_error_of_safetensors_is_an_os_error(tmp_path, monkeypatch):
    save_file = safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda tensors, path, **_: save_file(tensors, path / "a" / "b"))
    with pytest.raises(OSError, match=f"could not write .*{WEIGHTS}: .*No such file"):
        save_model(toys.transformer(), tmp_path)
    assert not contents(tmp_path)


HALF_WAY = """
import runpy, sys
from pathlib import Path

with runpy.run_path(sys.argv[1])["written_aside"](Path(sys.argv[2])) as aside:
    (aside / "model.safetensors").write_text("half")
    print(aside, flush=True)
    input()
"""


def test_a_save_clears_up_after_killed_saves_and_not_after_running_ones(tmp_path):
    (unlocked := tmp_path / ".saving-a1b2_c3d").mkdir()
    command = [sys.executable, "-c", HALF_WAY, writing.__file__, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        aside = Path(other.stdout.readline().strip())
        save_model(toys.transformer(), tmp_path)
        assert (aside / WEIGHTS).read_text() == "half"
        assert not unlocked.exists()
        other.kill()
    save_model(toys.transformer(), tmp_path)
    assert contents(tmp_path).keys() == {"config.json", "generation_config.json", WEIGHTS}


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(TypeError, match="needs a model from load_model"):
        save_model(toys.trigram(toys.trigram_table(4)), tmp_path)
    with pytest.raises(ValueError, match=r"has shape .*; the config implies"):
        save_model(jax.tree.map(lambda weight: jax.device_get(weight)[1:], toys.transformer()), tmp_path)
    assert not contents(tmp_path)
