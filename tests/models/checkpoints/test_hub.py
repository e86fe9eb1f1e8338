"""Loading by name, through the real client, from a stand-in for the Hub on this machine."""

import functools
import hashlib
import http.server
import threading
import time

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
        status, error, message = 200, "", ""
        if name != NAME:
            status, error = 404, "RepoNotFound"
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, error, message = 401, *hub.refusal
        elif not (hub.root / commit).is_dir():
            status, error, message = 404, "RevisionNotFound", f"Invalid rev id: {revision}"
        elif file in hub.forbidden:
            status, message = 403, "Your token may not read this file."
        elif not path.is_file():
            status, error = 404, "" if hub.is_mirror else "EntryNotFound"
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha256(content).hexdigest()}
        for key, value in {**headers, "X-Error-Message": message, "Content-Length": len(content)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if file in hub.cut else content)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.branches, server.requests, server.forbidden = tmp_path, {"main": FIRST}, [], ()
        server.after_request = lambda: None
        server.token, server.cut, server.is_mirror = None, (), False
        save_model(toys.transformer(), tmp_path / FIRST)
        for unwanted in ("pytorch_model.bin", "flax_model.msgpack", "stray.safetensors", "tokenizer.json"):
            (tmp_path / FIRST / unwanted).write_text("unwanted")

        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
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


def test_a_format_that_only_another_file_declares_is_named_before_the_weights_are_downloaded(hub):
    (hub.root / FIRST / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ValueError, match="ModelOpt's format 'NVFP4'"):
        load_model(NAME)
    assert WEIGHTS not in downloads(hub)


@pytest.mark.parametrize("settings", ["{}", '{"quantization": {"quant_algo": null}}', '{"quantization": 1}'])
def test_such_a_file_that_names_no_format_does_no_harm(hub, settings):
    (hub.root / FIRST / "hf_quant_config.json").write_text(settings)
    assert_same_weights(load_model(NAME), toys.transformer())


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


def test_a_subfolder_in_a_cache_of_its_own(hub, tmp_path):
    save_model(newer := tuned(toys.transformer()), hub.root / FIRST / "runs" / "step-9")
    shard(hub.root / FIRST / "runs" / "step-9")
    for _ in range(2):
        hub.requests.clear()
        assert_same_weights(load_model(NAME, subfolder="runs/step-9", cache_dir=tmp_path / "mine"), newer)
    assert hub.requests == [("HEAD", "runs/step-9/config.json")]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("refusal", "explanation"),
    [
        (("GatedRepo", "Accept the licence first."), "gated repo.*Accept the licence first"),
        (("", "Invalid username or password."), "Invalid username or password"),
    ],
    ids=["gated", "private"],
)
def test_a_model_that_needs_a_token(hub, refusal, explanation):
    hub.token, hub.refusal = "made-up", refusal
    with pytest.raises(ValueError, match=f"401.*{explanation}"):
        load_model(NAME)
    assert_same_weights(load_model(NAME, token="made-up"), toys.transformer())


def test_an_unknown_revision(hub):
    with pytest.raises(ValueError, match=r"Revision Not Found.*Invalid rev id: v9"):
        load_model(NAME, revision="v9")


def test_a_download_that_is_cut_is_named_and_can_be_tried_again(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.cut = [WEIGHTS]
    with pytest.raises(ValueError, match=rf"its {WEIGHTS} could not be fetched from the Hub: .*bytes"):
        load_model(NAME)
    hub.cut = []
    assert_same_weights(load_model(NAME), toys.transformer())


def test_an_unknown_name(hub):
    with pytest.raises(ValueError, match=r"lab/other is not a folder, .* could not be fetched from the Hub: .*404"):
        load_model("lab/other")


def test_a_generation_config_that_cannot_be_fetched_is_not_dropped_silently(hub):
    hub.forbidden = ["generation_config.json"]
    with pytest.warns(UserWarning, match=r"without generation_config\.json, which could not be fetched: .*403"):
        load_model(NAME)


@pytest.mark.filterwarnings("error")
def test_a_mirrors_bare_404_means_that_there_is_no_such_file(hub):
    hub.is_mirror = True
    (hub.root / FIRST / "generation_config.json").unlink()
    assert_same_weights(load_model(NAME), toys.transformer())


def test_weights_that_cannot_be_fetched_are_not_called_missing(hub):
    hub.forbidden = [WEIGHTS, "pytorch_model.bin"]
    with pytest.raises(ValueError, match=r"its weights could not be fetched from the Hub: .*403.*may not read"):
        load_model(NAME)
