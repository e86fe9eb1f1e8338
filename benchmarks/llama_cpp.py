"""llama.cpp's server as a peer. It needs `llama-server` on the PATH; conda-forge's `llama.cpp` has it."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.engines import CORES


def _write_gguf(name: str, path: Path) -> None:
    """A Llama-style checkpoint with SmolLM2's tokenizer, in float32."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(name)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        array = weight.detach().numpy()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and transformers halves.
            array = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def server(name: str, slots: int, tokens_per_slot: int) -> Iterator[Callable[[list[int], int], list[int]]]:
    """Gives a function from a prompt and a budget to the greedy tokens, which any thread may call."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener, address = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"http://127.0.0.1:{port}"

    def complete(ids: list[int], budget: int) -> list[int]:
        options = {"temperature": 0, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        body = json.dumps({"prompt": ids, "n_predict": budget, **options}).encode()
        with opener.open(f"{address}/completion", body) as response:
            return json.load(response)["tokens"]

    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(name, path := Path(folder) / "model.gguf")
        flags = {"model": path, "port": port, "parallel": slots, "ctx-size": slots * tokens_per_slot, "threads": CORES}
        command = ["llama-server", *(text for flag, value in flags.items() for text in (f"--{flag}", str(value)))]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(OSError), opener.open(f"{address}/health"):
                        break
                    time.sleep(0.2)
                yield complete
            finally:
                process.terminate()
