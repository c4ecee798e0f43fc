"""Model ids, against a small stand-in for the Hub that the real client talks to."""

import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    NORM,
    contents,
    f32,
    floats,
    run,
    succeed,
    write,
    write_gguf,
    write_model,
    write_shards,
)

COMMIT = "a" * 40
ROUTE = re.compile(r"(/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/(refs/pr/1|[^/]+))?/?(.*)")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, repository, kind, revision, name = ROUTE.match(
            unquote(urlsplit(self.path).path)
        ).groups()
        files = {name: data for name, data in contents(self.server.folder).items() if data}
        if repository == "owner/typo":
            self.answer(401, X_Error_Code="RepoNotFound")
        elif repository == "owner/busy":
            self.answer(503)
        elif revision not in (None, "main", "v1", "refs/pr/1", COMMIT):
            self.answer(404, X_Error_Code="RevisionNotFound")
        elif kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(d), "oid": n} for n, d in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif kind != "resolve":
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.answer(200, json.dumps(info).encode())
        elif repository == "owner/gated":
            self.answer(403, X_Error_Code="GatedRepo", X_Error_Message="Accept the licence first.")
        else:
            self.server.sent.add(name)
            tag = hashlib.sha256(files[name]).hexdigest()
            is_cut = repository == "owner/cut" and name.endswith(".safetensors")
            self.answer(200, files[name], 0 if is_cut else None, ETag=tag, X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def answer(self, status, body=b"", cut=None, **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.sent = tmp_path / "repository", set()
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def refused(source, cause, **options):
    with pytest.raises(la.CheckpointError, match=cause) as caught:
        la.load(source, **options)
    assert "\n" not in str(caught.value)


def test_only_what_is_read_is_downloaded_and_the_rest_is_listed(hub, tmp_path):
    write_shards(hub.folder, {"a.weight": floats(4, 16)}, {"b": NORM})
    needed = {"config.json", "hf_quant_config.json", "tokenizer.json", "code.py"}
    for name in needed:
        (hub.folder / name).write_text("{}")
    needed |= {*contents(hub.folder)}
    for name in ("model.fp16", "consolidated", "original/model"):
        write(hub.folder / f"{name}.safetensors", {"b": NORM})
    assert list(la.load("owner/model", revision="v1")) == ["a.weight", "b"]
    assert hub.sent == needed
    said = succeed("quantize", "owner/model", tmp_path / "out").stdout
    assert "consolidated.safetensors, model.fp16.safetensors, original/model.safetensors" in said


def test_consolidated_weights_alone(hub):
    write(hub.folder / "consolidated.safetensors", {"a": NORM})
    assert list(la.load("owner/model")) == ["a"]


def test_a_variant_in_more_shards_is_not_downloaded(hub):
    for name in ("unet", "unet.fp16-00001-of-00002", "unet.fp16-00002-of-00002"):
        write(hub.folder / f"{name}.safetensors", {"a": NORM})
    assert (list(la.load("owner/model")), hub.sent) == (["a"], {"unet.safetensors"})


def test_one_gguf_file_loads_and_several_are_listed(hub):
    write_gguf(hub.folder / "small.gguf", {"a": f32([1])})
    assert list(la.load("owner/model")) == ["a"]
    for i in (1, 2):
        write_gguf(hub.folder / f"big-0000{i}-of-00002.gguf", {f"b{i}": f32([1])})
    refused("owner/many", r"big-00001-of-00002.gguf, small.gguf; .* 'hf://owner/many/big-00001")
    assert list(la.load("hf://owner/many/big-00001-of-00002.gguf")) == ["b1", "b2"]


def test_several_copies_of_a_model_can_be_named(hub):
    for name in ("big", "small"):
        write(hub.folder / f"{name}.safetensors", {"a": NORM})
    refused("hf://owner/model@refs/pr/1", "as in 'hf://owner/model@refs%2Fpr%2F1/big.safetensors'")
    assert list(la.load("hf://owner/model@refs%2Fpr%2F1/big.safetensors")) == ["a"]


def test_subfolders_are_listed_and_can_be_named(hub):
    for name in ("unet", "vae"):
        write_model(hub.folder / name, {name: NORM}, {"part": name})
    refused("owner/model", "only in subfolders: unet, vae; name one, as in 'hf://owner/model/unet'")
    refused("hf://owner/model/typo", "has no 'typo'")
    refused("owner/model/vae", "it would be 'hf://owner/model/vae'")
    assert not hub.sent
    found = la.load("hf://owner/model@v1/vae")
    assert (list(found), found.config["part"]) == (["vae"], "vae")


def test_each_failure_has_its_own_cause(hub):
    write_model(hub.folder, {"a": NORM})
    refused("owner/typo", "no file or folder 'owner/typo', and .* downloaded.*RepositoryNotFound")
    refused("owner/busy", "503")
    refused("owner/gated", "Gated.*Accept the licence first")
    refused("owner/model", "RevisionNotFound", revision="v2")
    result = run("inspect", "owner/cut")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "could not be downloaded" in result.stderr


def test_offline_a_cached_model_still_loads(hub, monkeypatch):
    write_model(hub.folder, {"a": NORM})
    la.load("owner/model")
    hub.shutdown()
    hub.server_close()
    refused("owner/other", "ConnectError")
    assert list(la.load("owner/model")) == ["a"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("owner/other", "HF_HUB_OFFLINE")
    assert list(la.load("owner/model")) == ["a"]


def test_a_cached_model_loads_when_the_hub_never_answers(hub, monkeypatch):
    write_model(hub.folder, {"a": NORM})
    la.load("owner/model")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
        assert list(la.load("owner/model")) == ["a"]
        refused("owner/other", "Timeout")
