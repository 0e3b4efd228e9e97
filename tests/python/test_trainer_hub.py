"""Models from a hub, which is a server of the test's own."""

import contextlib
import hashlib
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch.distributed as dist
import transformers
from huggingface_hub import constants

from families import model_of
from model_folders import VOCABULARY, losses_of, recipe_for, saved
from shardwise._distributed import backend
from shardwise._models.loading.source import Source
from shardwise.errors import InputError
from training import refusal, train

COMMIT, OLDER = 40 * "a", 40 * "c"
NAME = "org/model"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        name = path.partition("/resolve/")[2].partition("/")[2]
        failures = self.server.failures
        revision = re.search(r"/(resolve|revision|tree)/([^/]+)", path)
        commit = {"main": COMMIT, "v1": OLDER}.get(revision[2], revision[2]) if revision else COMMIT
        files = self.server.older if commit == OLDER else files
        status = failures.get(name or "lists") or failures.get("*", 200)
        if "/tree/" in path:
            is_root = path.endswith((commit, "main"))
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(entries if is_root else []).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": commit}).encode()
        else:
            body = files.get(name, b"")
            status = 404 if name not in files and status == 200 else status
        status = status if len(commit) == len(COMMIT) else 404
        body = body if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        if len(commit) != len(COMMIT):
            headers |= {"X-Error-Code": "RevisionNotFound"}
        if status == 401:
            headers |= {"X-Error-Code": "GatedRepo", "X-Error-Message": "Please log in."}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_arguments):
        pass


@contextlib.contextmanager
def one_rank():
    """The hub's address is set in this process only."""
    backend.ensure_world("cpu", None)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    model, folder = model_of("llama", vocab_size=VOCABULARY), tmp_path_factory.mktemp("model")
    saved(model, folder, max_shard_size="80KB")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "LICENSE").write_text("terms")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.older, server.failures = files, files | {"LICENSE": b"older"}, {}
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for client in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
            monkeypatch.setattr(client, "endpoint", address)
        monkeypatch.setattr(time, "sleep", lambda _seconds: None)  # Between the client's tries.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "LICENSE"])
def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_missing(hub, name):
    hub.failures[name] = 503
    with pytest.raises(InputError, match=f"does not give {name}"):
        Source.open(NAME)
    hub.failures = {"*": 503}  # And what the first try left in the cache is not enough.
    with pytest.raises(InputError, match="does not give"):
        Source.open(NAME)


def test_a_mirror_need_not_list_files(hub):
    hub.failures["lists"] = 503
    with pytest.raises(InputError, match="does not give its list of files"):
        Source.open(NAME)
    hub.failures = {"lists": 404, "generation_config.json": 503}
    with pytest.raises(InputError, match="does not give generation_config"):
        Source.open(NAME)
    hub.failures = {"lists": 404}
    assert "model.norm.weight" in Source.open(NAME).open_weights()


def test_a_gated_model_says_how_to_log_in(hub):
    hub.failures["*"] = 401
    with pytest.raises(InputError, match=r"is gated.*hf auth login.*Please log in"):
        Source.open(NAME)


def test_adapters_go_on_with_the_commit_that_they_began_on(hub, tmp_path, monkeypatch):
    with one_rank():
        train(recipe_for(NAME, tmp_path, "--model.lora.rank=2"))
        manifest = json.loads(next(tmp_path.glob("out/checkpoints/*/manifest.json")).read_text())
        assert (manifest["base"]["name"], manifest["base"]["commit"]) == (NAME, COMMIT)
        monkeypatch.setattr(sys.modules[__name__], "COMMIT", 40 * "b")
        hub.files = hub.files | {"config.json": b"{}"}
        train(longer := recipe_for(NAME, tmp_path, "--model.lora.rank=2", "--train.steps=3"))
    assert len(losses_of(longer)) == 3


@pytest.mark.parametrize("options", [[], ["--model.lora.rank=2"]])
def test_a_run_resumes_on_the_commit_that_its_revision_had(
    hub, tmp_path, monkeypatch, capsys, options
):
    def recipe(revision, steps):
        return recipe_for(
            NAME, tmp_path, f"--model.revision={revision}", f"--train.steps={steps}", *options
        )

    with one_rank():
        assert "has no branch, tag or commit 'v9'; check model.revision" in refusal(recipe("v9", 1))
        train(recipe("v1", 1))
        assert "downloading model-00001" in capsys.readouterr().out
        monkeypatch.setattr(sys.modules[__name__], "OLDER", 40 * "d")  # The tag has moved.
        hub.older = hub.older | {"config.json": b"{}"}
        train(recipe("v1", 2))
        train(recipe(40 * "c", 3))
        assert f"was at commit {40 * 'c'}, and model.revision is {COMMIT}" in refusal(
            recipe("main", 4)
        )
    assert (tmp_path / "out/model/LICENSE").read_text() == "older"
    assert f"`{NAME}` at commit `{40 * 'c'}`" in (tmp_path / "out/model/README.md").read_text()
    for file in tmp_path.glob("out/adapter/adapter_config.json"):
        assert json.loads(file.read_text())["revision"] == 40 * "c"


def test_a_model_from_scratch_downloads_no_weights(hub, files, tmp_path):
    hub.failures = {name: 503 for name in files if "safetensors" in name}
    with one_rank():
        train(recipe := recipe_for(NAME, tmp_path, "--model.init=random"))
    assert len(losses_of(recipe)) == 2


def test_a_cached_model_needs_no_hub_and_the_caches_links_work(hub, files, ranks, tmp_path):
    keys = Source.open(NAME).open_weights().keys()
    hub.failures["*"] = 503
    assert Source.open(NAME).open_weights().keys() == keys

    snapshot = next((tmp_path / "cache").glob(f"*/snapshots/{COMMIT}"))
    assert all(path.is_symlink() for path in snapshot.iterdir())
    recipe = recipe_for(snapshot, tmp_path)
    ranks.run(1, train, recipe)
    assert len(losses_of(recipe)) == 2
    assert (recipe.output / "model/LICENSE").read_bytes() == files["LICENSE"]
