import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
from support import toys

import jaxgen
from jaxgen import decode

EXAMPLE = Path(__file__).parents[2] / "examples" / "several_hosts.py"


def test_two_processes_give_the_result_of_one(tmp_path):
    model = toys.transformer()
    jaxgen.save_model(model, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, EXAMPLE, tmp_path, "--coordinator", address, "--hosts", "2", "--host"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    hosts = [subprocess.Popen([*command, str(i)], env=environment, stdout=subprocess.PIPE, text=True) for i in (0, 1)]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]

    lines = [json.loads(line) for output in outputs for line in output.splitlines() if line.startswith("{")]
    prompts = [line["prompt"] for line in lines]
    assert [prompt[0] for prompt in prompts] == [5, 9, 6, 10]
    expected = decode.generate(model, prompts, max_new_tokens=8, strategy=decode.Sample(), key=jax.random.key(0))
    assert [[line["tokens"]] for line in lines] == expected.tolist()
