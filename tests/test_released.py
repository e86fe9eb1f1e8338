"""What was written against the last release, or saved by any, still works.

In `released/`, `*.py.txt` are the examples of 3d92a7d's docs, and `interface.json` has its names, arguments and flags.
The folders never change, and `expected.json` in each is what its release generated from it:

| Release | `save_model` | `save_adapter` |
|---|---|---|
| c6aee70 | `llama`, `t5` | |
| fc9dea2 | `mixtral` | `mixtral-adapter`, `gemma3-adapter` |
| 3d92a7d | `llama-int4`, `mixtral-int8` | `gemma3-adapter-2` |

`gemma3` is a multimodal checkpoint from transformers.
"""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from support import interface, toys

import jaxgen
from jaxgen import decode

RELEASED = Path(__file__).parent / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
PAGES = sorted(path.name.removesuffix(".py.txt") for path in RELEASED.glob("*.py.txt"))
QUICK = "protocol", "function", "search"


@functools.cache
def run(page):
    path, names = RELEASED / f"{page}.py.txt", {"__name__": __name__}
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [page if page in QUICK else pytest.param(page, marks=pytest.mark.slow) for page in PAGES]
)
def test_the_examples_run(page):
    assert {"decode", "pipe"} & run(page).keys()


@pytest.mark.parametrize("name", ["transformer", "recurrent"])
def test_their_models_take_prefixes(name):
    model, options = run("protocol")[name], {"max_new_tokens": 5, "strategy": decode.Beam(2)}
    turn = decode.generate(model, [[5, 6, 7]], max_new_tokens=3, return_prefix=True)
    history = [5, 6, 7, *turn.tolist()[0][0]]
    expected = decode.generate(model, [[*history, 8], history], **options)
    toys.assert_same(decode.generate(model, [[8], []], prefix=turn.prefix, **options), expected)


def test_filler_past_a_position_table_leaves_gradients_finite():
    gradient = jax.jit(jax.grad(lambda model: decode.score(model, [[5] * 50], [[6, 7]]).total_logprob.sum()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(run("protocol")["transformer"])))


@pytest.mark.parametrize("name", sorted(path.parent.name for path in RELEASED.glob("*/expected.json")))
def test_saved_checkpoints_and_adapters_give_what_they_gave(name):
    base, expected = name.partition("-adapter")[0], json.loads((RELEASED / name / "expected.json").read_text())
    model = jaxgen.load_model(RELEASED / base, adapter=None if name == base else RELEASED / name)
    result = decode.generate(model, [[5, 6, 7], [8]], max_new_tokens=6, eos_token_id=())
    assert result.tolist() == expected["tokens"]
    np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=1e-5)


def test_every_name_and_argument_is_kept():
    old, new = INTERFACE["names"], interface.names()
    assert sorted(old.keys() - new.keys()) == []
    called = [name for name in old if old[name] is not None]
    assert [f"{name}: {why}" for name in called for why in interface.broken_calls(old[name], new[name])] == []


def test_every_flag_is_kept():
    new = interface.flags()
    assert sorted(INTERFACE["flags"].keys() - new.keys()) == []
    for flag, (values, default, choices) in INTERFACE["flags"].items():
        assert new[flag][:2] == [values, default], flag
        assert new[flag][2] is None or (choices and set(choices) <= set(new[flag][2])), flag


@pytest.mark.parametrize(
    ("changed", "reasons"),
    [
        (lambda a, b=1, d=0, c=2, **more: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b is now KEYWORD_ONLY"]),
        (lambda a, b=1, *, c=3: 0, ["c had the default 2, and has 3"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_a_broken_call_would_be_noticed(changed, reasons):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert list(interface.broken_calls(old, interface.parameters(changed))) == reasons
