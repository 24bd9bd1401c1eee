"""Checkpoints of other toolkits, written here in miniature with the keys and layouts of the real ones."""

import json
import os
import struct
import tracemalloc
import zipfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import nmt
from nmt.formats.resolve import find_model
from nmt.io.tensors import write_tensors

WEIGHT = torch.zeros(4, 2)


def fairseq(path, **options):
    state = {"args": Namespace(arch="transformer"), "model": {"encoder.embed_tokens.weight": WEIGHT}}
    torch.save(state | {"optimizer_history": [{"num_updates": 9}], "extra_state": {}}, path, **options)


def opennmt(path, **options):
    weights = {"encoder.embeddings.make_embedding.emb_luts.0.weight": WEIGHT}
    torch.save({"model": weights, "generator": {}, "vocab": {"src": ["a"]}, "opt": Namespace()}, path, **options)


def marian_npz(path):
    with path.open("wb") as file:  # the first tensor is larger than what is read of the file's start
        np.savez(file, decoder_ff_logit_out_b=np.zeros(2**20), **{"Wemb": WEIGHT, "special:model.yml": np.zeros(3)})


def marian_bin(path):
    path.write_bytes(struct.pack("<6Q", 1, 1, 5, 0x404, 2, 32) + b"Wemb\0" + struct.pack("<2i", 4, 2) + bytes(256))


def opus_archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("opus.spm32k-spm32k.transformer-align.model1.npz.best-perplexity.npz", bytes(99))
        archive.writestr("decoder.yml", "beam-size: 6")


def ctranslate2(path):
    path.write_bytes(struct.pack("<IH", 6, 16) + b"TransformerSpec\0" + struct.pack("<II", 7, 0))


def eole(path):
    save_file({"src_emb.embeddings.weight": WEIGHT}, path)


LEGACY = {"_use_new_zipfile_serialization": False}
CHECKPOINTS = [
    ("fairseq", "checkpoint_best.pt", fairseq),
    ("fairseq", "model4.pt", partial(fairseq, **LEGACY)),
    ("OpenNMT-py", "model_step_1000.pt", opennmt),
    ("OpenNMT-py", "averaged.pt", partial(opennmt, **LEGACY)),
    ("Marian", "model.npz", marian_npz),
    ("Marian", "model.bin", marian_bin),
    ("Marian", "opus-2020-02-26.zip", opus_archive),
    ("CTranslate2", "model.bin", ctranslate2),
    ("eole", "model.00.safetensors", eole),
]


def error_of(path):
    with pytest.raises(nmt.UserError) as caught:
        nmt.Translator.load(path, devices="cpu")
    return str(caught.value)


@pytest.mark.parametrize(("toolkit", "name", "write"), CHECKPOINTS)
def test_a_file_or_its_folder_is_named_by_its_content(tmp_path, toolkit, name, write):
    write(path := tmp_path / name)
    (tmp_path / "dict.txt").write_text("optimizer_history 7")
    messages = [error_of(path), error_of(tmp_path)]
    (tmp_path / "config.json").write_text("{}")  # CTranslate2 and eole have one
    messages += [error_of(tmp_path), error_of(path.rename(tmp_path / "checkpoint_last.pt"))]
    for message in messages:
        assert f" {toolkit} " in message and "cannot load" in message and "docs/migrating.md" in message
        assert "\n" not in message and "by its name" not in message and ("OPUS-MT" in message) == (toolkit == "Marian")
    assert name in messages[1]


@pytest.mark.parametrize(
    ("name", "toolkit"), [("checkpoint12.pt", "fairseq"), ("de_step_5.pt", "OpenNMT-py"), ("model.npz", "Marian")]
)
def test_the_name_decides_if_the_content_does_not(tmp_path, name, toolkit):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    for path in (tmp_path / name, tmp_path):
        assert toolkit in error_of(path) and "by its name" in error_of(path)


@pytest.mark.slow
def test_both_commands_reject_it_in_one_line(run, corpus):
    fairseq(Path("best.pt"))
    assert "best.pt is a fairseq checkpoint" in run("translate", "model=best.pt", fails=True)
    training = [f"data.train.src={corpus}/train.en", f"data.train.tgt={corpus}/train.de", "out=out", "devices=cpu"]
    assert "best.pt is a fairseq checkpoint" in run("train", "init=best.pt", *training, fails=True)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_unpickled_and_little_is_read(tmp_path):
    torch.save({"args": MakesFolder(tmp_path / "ran"), "optimizer_history": []}, path := tmp_path / "a", **LEGACY)
    os.truncate(path, 2**28)
    tracemalloc.start()
    try:
        assert "fairseq" in error_of(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"model_type": "marian"}, "pytorch_model.bin": {}},
        {"config.json": {"model_type": "fsmt"}, "model.safetensors.index.json": {}},
        {"config.json": {"format_version": 5}},
        {"checkpoints/step-3.safetensors": {}},
    ],
)
def test_a_folder_that_nmt_reads_may_hold_other_checkpoints_too(tmp_path, files):
    fairseq(tmp_path / "checkpoint_best.pt")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    assert find_model(tmp_path) == tmp_path


def test_other_files_are_not_blamed_on_a_toolkit(tmp_path):
    torch.save({"model.encoder.embed_tokens.weight": WEIGHT}, tmp_path / "pytorch_model.bin")
    write_tensors(tmp_path / "step-3.safetensors", {"src_emb.embeddings.weight": WEIGHT})
    np.savez(tmp_path / "vectors.npz", WEIGHT)
    os.mkfifo(tmp_path / "model.npz")
    assert "it has no config.json" in error_of(tmp_path)
    assert "give the folder" in error_of(tmp_path / "pytorch_model.bin")
