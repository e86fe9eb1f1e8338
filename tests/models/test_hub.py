"""Loading by name, through the real client, from a stand-in for the Hub on this machine."""

import functools
import hashlib
import http.server
import threading

import huggingface_hub
import pytest
from support import toys
from support.checkpoints import INDEX, WEIGHTS, assert_same_weights, shard, tuned

from jaxgen import load_model, save_model

NAME, FIRST, SECOND = "lab/tiny", "1" * 40, "2" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = hub.branches.get(revision, revision)
        path = hub.root / commit / file
        hub.requests.append((self.command, file))
        hub.after_request()
        status, error = 200, ""
        if name != NAME:
            status, error = 404, "RepoNotFound"
        elif file in hub.forbidden:
            status = 403
        elif not path.is_file():
            status, error = 404, "EntryNotFound"
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha256(content).hexdigest()}
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.branches, server.requests, server.forbidden = tmp_path, {"main": FIRST}, [], ()
        server.after_request = lambda: None
        save_model(toys.transformer(), tmp_path / FIRST)
        for unwanted in ("pytorch_model.bin", "flax_model.msgpack", "stray.safetensors", "tokenizer.json"):
            (tmp_path / FIRST / unwanted).write_text("unwanted")

        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def downloads(hub):
    return {file for method, file in hub.requests if method == "GET"}


def test_only_the_configs_and_the_weights_are_downloaded(hub):
    assert_same_weights(load_model(NAME), toys.transformer())
    assert downloads(hub) == {"config.json", "generation_config.json", WEIGHTS}


def test_only_the_shards_in_the_index_are_downloaded(hub):
    shard(hub.root / FIRST)
    assert_same_weights(load_model(NAME), toys.transformer())
    shards = {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    assert downloads(hub) == {"config.json", "generation_config.json", INDEX, *shards}


def test_an_unknown_architecture_fails_before_the_weights_are_downloaded(hub):
    (hub.root / FIRST / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(ValueError, match="'mamba' is not supported"):
        load_model(NAME)
    assert WEIGHTS not in downloads(hub)


@pytest.mark.filterwarnings("error")
def test_a_second_load_asks_once_and_an_offline_one_never(hub, monkeypatch):
    (hub.root / FIRST / "generation_config.json").unlink()
    load_model(NAME)
    hub.requests.clear()
    load_model(NAME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(load_model(NAME), toys.transformer())
    assert hub.requests == [("HEAD", "config.json")]


def test_offline_with_nothing_cached(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"config\.json could not be fetched from the Hub: .*offline"):
        load_model(NAME)


def test_a_revision_is_honoured_and_a_push_during_a_load_is_not_mixed_in(hub):
    save_model(newer := tuned(toys.transformer()), hub.root / SECOND)
    hub.after_request = lambda: hub.branches.update(main=SECOND)
    assert_same_weights(load_model(NAME), toys.transformer())
    assert_same_weights(load_model(NAME), newer)
    assert_same_weights(load_model(NAME, revision=FIRST), toys.transformer())


def test_an_unknown_name(hub):
    with pytest.raises(ValueError, match=r"lab/other is not a folder, .* could not be fetched from the Hub: .*404"):
        load_model("lab/other")


def test_a_generation_config_that_cannot_be_fetched_is_not_dropped_silently(hub):
    hub.forbidden = ["generation_config.json"]
    with pytest.warns(UserWarning, match=r"without generation_config\.json, which could not be fetched: .*403"):
        load_model(NAME)


def test_weights_that_cannot_be_fetched_are_not_called_missing(hub):
    hub.forbidden = [WEIGHTS, "pytorch_model.bin"]
    with pytest.raises(ValueError, match=r"its weights could not be fetched from the Hub: .*403"):
        load_model(NAME)
