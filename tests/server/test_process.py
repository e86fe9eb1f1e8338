"""`jaxgen serve` as a process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import jax
import pytest
from support.text.serving import NAME, Served, wait_until
from support.text.spelling import checkpoint

from jaxgen import models


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_it_serves_on_the_loopback_address_and_ends_cleanly(pipe, stop, tmp_path):
    models.save_adapter(models.add_lora(pipe.model, 2, key=jax.random.key(0)), tmp_path)
    command = [sys.executable, "-m", "jaxgen", "serve", checkpoint("small").folder, "--port", "0", "--batch-size", "1"]
    command += ["--served-model-name", NAME, "--no-do-sample", "--eos-token-id", "3", "--max-queue", "9000"]
    command += ["--lora", f"tuned={tmp_path}", *["--warm-up"] * (stop == signal.SIGINT)]
    environment = {"JAX_COMPILATION_CACHE_DIR": "", **os.environ, "JAXGEN_API_KEY": "key"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # It compiles sooner.
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            served = Served(int(re.fullmatch(r"jaxgen: serving: tiny at http://127\.0\.0\.1:(\d+)/v1\n", line)[1]))
            [[expected]] = pipe("a", max_new_tokens=16, eos_token_id=3).generations
            assert served.complete("a").choices[0].text == expected.text
            assert served.client.completions.create(model="tuned", prompt="a").choices[0].text == expected.text
            assert served.ask("/v1/models")[0] == 401

            endless = {"prompt": ["a"] * 3000, "max_tokens": 16, "stream": True}
            with contextlib.closing(served.send("/v1/completions", endless, Authorization="Bearer key")) as connection:
                response = connection.getresponse()
                wait_until(lambda: served.pending > 1000)
                process.send_signal(stop)
                last = response.read().decode().split("data: ")[-1]
            assert json.loads(last)["error"]["message"] == "the server is shutting down"
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
