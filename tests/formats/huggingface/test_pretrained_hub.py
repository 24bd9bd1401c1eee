"""Hub names, against a mock hub on localhost."""

import hashlib
import json
import sys
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import huggingface_hub
import multilingual
import pytest
import torch
from huggingface_hub import constants
from pretrained import checkpoint, copy_of, edit_json, pytestmark, save_adapter  # noqa: F401

import nmt
from nmt.formats.model_folder import load_spec, read_tensors
from nmt.formats.resolve import find_local, find_model
from tools.bench.quality.pretrained import load_theirs


class Handler(BaseHTTPRequestHandler):
    """Serves the folders in `server.root` as owner/FOLDER, and notes the files that are fetched."""

    def do_HEAD(self):
        _, _, name, _, _, file = self.path.split("/")
        path = self.server.root / name / file
        is_there = path.exists() and file not in self.server.failing
        content = path.read_bytes() if is_there else b""
        self.send_response(200 if is_there else 403 if path.exists() else 404)
        if not (path.exists() or self.server.is_mirror):
            self.send_header("X-Error-Code", "EntryNotFound" if path.parent.exists() else "RepoNotFound")
        for header in self.server.explanation.items() if file in self.server.failing else ():
            self.send_header(*header)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.server.requested.append(file)
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requested, server.failing = tmp_path / "hub", [], set()
        server.is_mirror, server.explanation = False, {}
        server.root.mkdir()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "bart", "marian-separate"])
def test_a_name_is_fetched_once_and_without_unneeded_files(name, hub, run):
    (copy_of(name, hub.root) / "pytorch_model.bin").write_text("a second copy of the weights")
    Path("input").write_text("A dog runs.\n")
    options = ("input=input", "devices=cpu", "max_output_length=5")
    expected = run("translate", f"model={checkpoint(name)}", *options)
    assert run("translate", f"model=owner/{name}", *options) == expected and "pytorch_model.bin" not in hub.requested
    hub.requested.clear()
    assert run("translate", f"model=owner/{name}", *options) == expected and not hub.requested


def test_a_mirror_need_not_say_why_an_optional_file_is_not_found(hub):
    copy_of("bart", hub.root, ["tokenizer_config.json"])
    hub.is_mirror = True
    assert load_spec(find_model("owner/bart")).config == load_spec(checkpoint("bart")).config


def test_an_interrupted_fetch_of_shards_is_completed(hub):
    folder = copy_of("bart", hub.root, ["*.safetensors"])
    load_theirs(checkpoint("bart"))[0].save_pretrained(folder, max_shard_size="20KB")
    hub.failing = {last := max(folder.glob("*.safetensors")).name}
    with pytest.raises(nmt.UserError, match=last):
        find_model("owner/bart")
    hub.failing = set()
    assert load_spec(find_model("owner/bart")).config == load_spec(checkpoint("bart")).config


def test_another_architectures_weights_are_not_fetched(hub):
    (copy_of("t5", hub.root) / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(nmt.UserError, match="owner/t5 has the architecture llama"):
        find_model("owner/t5")
    assert set(hub.requested) == {"config.json"}


def test_an_unknown_name_is_one_line(hub, run):
    assert "check the name" in run("translate", "model=owner/nothing", fails=True)


def test_offline_only_the_cache_is_used(hub, monkeypatch):
    for name in ("t5", "bart"):
        copy_of(name, hub.root)
    folder = find_model("owner/t5")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("owner/t5") == folder
    with pytest.raises(nmt.UserError, match=r"owner/bart, and it is not in the cache.*HF_HUB_OFFLINE"):
        find_model("owner/bart")


def test_local_paths_are_not_sent_to_the_hub(hub):
    Path("runs").mkdir()
    for name in ("runs/edne", "./owner/t5", "/owner/t5", "a/b/c", "ende", Path("owner/t5")):
        with pytest.raises(nmt.UserError, match="does not exist"):
            find_model(name)
    assert not hub.requested


@pytest.mark.parametrize(
    "owner",
    ["runs", "Runs", "out", "outputs", "models", "checkpoints", "ckpt", "exp3", "my_models", "runs-2024", "data", "01"],
)
def test_a_usual_folder_name_is_neither_fetched_nor_taken_from_the_cache(owner, hub):
    copy_of("t5", hub.root)
    for is_cached in (False, True):
        with pytest.raises(nmt.UserError, match=f"does not exist.*hf://{owner}/t5"):
            find_model(f"{owner}/t5")
        assert not hub.requested and find_local(f"{owner}/t5") is None
        assert bool(find_local(f"hf://{owner}/t5")) == is_cached
        assert load_spec(find_model(f"hf://{owner}/t5")).is_huggingface
        hub.requested.clear()


@pytest.mark.parametrize("owner", ["Helsinki-NLP", "google-t5", "facebook", "hf-internal-testing", "outfit", "t5"])
def test_other_owners_are_fetched_from_the_hub(owner, hub):
    copy_of("t5", hub.root)
    assert find_local(f"{owner}/t5") is None and not hub.requested
    assert find_model(f"{owner}/t5") == find_local(f"{owner}/t5")


def test_a_local_folder_always_wins_over_the_cache(hub, monkeypatch):
    def error_for(name):
        with pytest.raises(nmt.UserError) as caught:
            find_model(name)
        assert find_local(name) is None
        return str(caught.value)

    copy_of("t5", hub.root)
    theirs = [find_model(name) for name in ("thesis/t5", "thseis/t5")]
    hub.requested.clear()
    Path("thesis").symlink_to("a disk that is not mounted")
    assert "does not exist" in error_for("thesis/t5")
    Path("a disk that is not mounted").mkdir()
    assert "does not exist" in error_for("thesis/t5")
    Path("thesis/t5").mkdir()
    assert find_model("thesis/t5") == find_local("thesis/t5") == Path("thesis/t5")
    assert "did you mean thesis/t5?" in error_for("thseis/t5")
    Path("notes/drafts").mkdir(parents=True)
    monkeypatch.chdir("notes/drafts")
    assert "did you mean ../../thesis/t5?" in error_for("thesis/t5")
    assert find_model("hf://thesis/t5") == theirs[0] and not hub.requested


def test_the_commands_take_the_hubs_scheme(hub, run):
    copy_of("t5", hub.root)
    Path("input").write_text("A dog runs.\n")
    options = ("input=input", "devices=cpu", "max_output_length=5")
    assert run("translate", "model=hf://runs/t5", *options) == run("translate", f"model={checkpoint('t5')}", *options)
    assert "hf://owner/model" in run("translate", "model=hf://../t5", *options, fails=True)


def test_an_adapter_is_fetched_with_its_base_model(hub):
    copy_of("t5", hub.root)
    save_adapter(checkpoint("t5"), local := hub.root / "adapter", target_modules=["q"])
    expected = read_tensors(local, load_spec(local))
    edit_json(local / "adapter_config.json", base_model_name_or_path="owner/t5")
    for _ in range(2):
        hub.requested.clear()
        folder = find_model("owner/adapter")
        torch.testing.assert_close(read_tensors(folder, load_spec(folder)), expected, rtol=0, atol=0)
    assert not hub.requested


@pytest.mark.parametrize("name", multilingual.MAKERS)
def test_multilingual_families_are_fetched_whole(name, hub):
    expected = load_spec(multilingual.copy_of(name, hub.root))
    found = load_spec(find_model(f"owner/{name}"))
    assert (found.config, found.usage, found.tokenizers.digest()) == (
        expected.config,
        expected.usage,
        expected.tokenizers.digest(),
    )


def test_small_100_is_not_taken_for_m2m_100(hub):
    (multilingual.copy_of("m2m", hub.root) / "tokenization_small100.py").write_text("# its tokenizer")
    with pytest.raises(nmt.UserError, match="has a tokenizer of its own"):
        load_spec(find_model("owner/m2m"))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(("code", "hint"), [("GatedRepo", "accept its terms"), ("Other", "HF_TOKEN")])
def test_the_hubs_explanation_is_shown(file, code, hint, hub):
    copy_of("t5", hub.root)
    message = "Access to model owner/t5 is restricted and you are not in the authorized list. Visit its page to ask."
    hub.failing, hub.explanation = {file}, {"X-Error-Code": code, "X-Error-Message": message}
    with pytest.raises(nmt.UserError, match=f"{message}.*{hint}"):
        find_model("owner/t5")


def test_a_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(nmt.UserError, match=r"pip install 'nmt\[pretrained\]'"):
        find_model("owner/t5")
