"""What nmt-embed stores: damage is named, older files resume, and nothing of the user's is overwritten."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from embedding import count, interrupted, topic_lines
from helpers import snapshot, write_lines
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nmt
from nmt.embed.skipgram.model import SkipGram
from nmt.embed.swivel.model import Swivel


@pytest.fixture(params=[SkipGram, Swivel])
def stopped(request, tmp_path, monkeypatch):
    """The config of a run that was stopped, and the vectors that it must end with."""
    monkeypatch.setattr("nmt.embed.swivel.model._MAX_STEPS_PER_ROUND", 25)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that skip-gram is deterministic
    text, method = write_lines(tmp_path / "text", topic_lines(300)), request.param.__name__.lower()
    config = nmt.EmbedConfig(input=text, output=str(tmp_path / "v"), method=method, dim=4, epochs=3, devices="cpu")
    uninterrupted = nmt.fit_vectors(replace(config, output=str(tmp_path / "unbroken"))).read_bytes()
    interrupted(config, request.param, after_rounds=1)
    yield config, uninterrupted
    torch.set_num_threads(threads)


def test_any_damage_gives_the_right_vectors_or_names_the_file(stopped, tmp_path):
    (config, uninterrupted), work, rng = stopped, tmp_path / "v.work", random.Random(0)
    intact, errors = shutil.copytree(work, tmp_path / "sound"), 0
    paths = sorted(work / path.relative_to(intact) for path in intact.rglob("[!.]*.*"))
    for path in paths * 8:
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(intact, work)
        content = bytearray(path.read_bytes())
        position = rng.randrange(len(content))
        content[position : position + 8] = rng.choice(
            [bytes(8), b"", bytes([content[position] ^ 1]) + content[position + 1 :][:7]]
        )
        path.write_bytes(content)
        try:
            assert nmt.fit_vectors(config).read_bytes() == uninterrupted
        except nmt.UserError as error:
            assert path.name in str(error) and str(work) in str(error)
            errors += 1
    assert len(paths) >= 5 and errors > 5 * len(paths)


def test_damaged_text_is_prepared_again_once_it_is_deleted(stopped, tmp_path, caplog):
    config, uninterrupted = stopped
    (words := tmp_path / "v.work" / config.method / "words.txt").write_bytes(words.read_bytes().replace(b"-", b"+"))
    with pytest.raises(nmt.UserError, match=r"words\.txt is damaged"):
        nmt.fit_vectors(config)
    shutil.rmtree(words.parent)
    assert nmt.fit_vectors(config).read_bytes() == uninterrupted and "Resuming at" in caplog.text


def test_a_run_without_checksums_resumes(stopped, tmp_path, caplog, monkeypatch):
    config, uninterrupted = stopped
    for path in tmp_path.glob("v.work/checkpoints/*.safetensors"):
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["nmt"])
        del header["checksum"]
        metadata = {"nmt": json.dumps(header)} if header else None
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)
    path, status = tmp_path / "v.work" / config.method / "manifest.json", Path(config.input).stat()
    manifest = json.loads(path.read_bytes())
    del manifest["checksums"]
    manifest |= {"format_version": 1, "checksum": manifest.pop("digest")}
    manifest["origin"]["files"] = [["text", status.st_size, status.st_mtime_ns]]
    path.write_text(json.dumps(manifest))
    monkeypatch.delattr("nmt.embed.prepare.read_text")
    assert nmt.fit_vectors(config).read_bytes() == uninterrupted and "Resuming at" in caplog.text


def edit_unnoticed(path):
    status = Path(path).stat()
    Path(path).write_bytes(Path(path).read_bytes().replace(b"1", b"x"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_other_text_of_the_same_size_and_time_is_rejected(stopped):
    edit_unnoticed(stopped[0].input)
    with pytest.raises(nmt.UserError, match="unfinished run: the text's checksum was"):
        nmt.fit_vectors(stopped[0])


def test_kept_shards_know_their_input_by_its_content(tmp_path):
    shards = count(tmp_path / "shards", input=(text := write_lines(tmp_path / "text", topic_lines(300))))
    count(shards, input=shutil.copy(text, tmp_path / "moved"))
    edit_unnoticed(text)
    with pytest.raises(nmt.UserError, match="the input may have changed"):
        count(shards, input=text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("input=text output=link", "is also read"),
        ("vectors=text output=link", "is also read"),
        ("input=text output=questions similarity=questions", "is also read"),
        ("input=. output=questions method=swivel swivel.spark=true", "is also read"),
        ("input=te* output=text method=swivel swivel.spark=true", "is also read"),
        ("input=text output=model/model.safetensors", "belongs to the model"),
        ("input=text output=shards/cells.bin", "belongs to the counts"),
        ("input=text output=new/words.txt method=swivel swivel.shards=new", "belongs to the counts"),
        ("input=text output=a", "holds a.work/checkpoints/mine"),
        ("input=text output=b", "holds b.work/swivel/mine"),
    ],
)
def test_nothing_of_the_users_is_overwritten(run, tmp_path, options, message):
    names = "text questions model/config.json model/model.safetensors shards/manifest.json shards/cells.bin"
    for name in [*names.split(), "a.work/checkpoints/mine", "b.work/swivel/mine"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(tmp_path / name, ["a b 1"] * 5)
    (tmp_path / "link").symlink_to("text")
    before = snapshot(tmp_path)
    assert message in run("embed", *options.split(), fails=True)
    assert snapshot(tmp_path) == before
