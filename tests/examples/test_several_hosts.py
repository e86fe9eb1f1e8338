import json
from pathlib import Path

import jax
from support import toys
from support.hosts import run_on_two_hosts

import jaxgen
from jaxgen import decode

EXAMPLE = Path(__file__).parents[2] / "examples" / "several_hosts.py"


def test_two_processes_give_the_result_of_one(tmp_path):
    model = toys.transformer()
    jaxgen.save_model(model, tmp_path)
    outputs = run_on_two_hosts(
        lambda address, host: [EXAMPLE, tmp_path, "--coordinator", address, "--hosts", "2", "--host", host], devices=2
    )

    lines = [json.loads(line) for output in outputs for line in output.splitlines() if line.startswith("{")]
    prompts = [line["prompt"] for line in lines]
    assert [prompt[0] for prompt in prompts] == [5, 9, 6, 10]
    expected = decode.generate(model, prompts, max_new_tokens=8, strategy=decode.Sample(), key=jax.random.key(0))
    assert [[line["tokens"]] for line in lines] == expected.tolist()
