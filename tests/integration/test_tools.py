import argparse
import gzip
import hashlib
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, random_ids, token_pairs
from torch.testing import assert_close

import tools.bench.measure as measure
import tools.bench.quality.equal_time as quality_eole
import tools.bench.quality.presets as bench_quality
import tools.bench.quality.variants as quality_variants
import tools.bench.system.ablation as bench_tricks
import tools.bench.train.transformer as bench_train
import tools.fetch_multi30k as fetch_multi30k
from tools.bench.peers.training import Speed, write_pieces
from tools.bench.quality.multi30k import Trained
from tools.demo_data import number


@pytest.mark.parametrize(
    ("value", "english", "german"),
    [
        (17, "seventeen", "siebzehn"),
        (31, "thirty-one", "einunddreißig"),
        (100, "one hundred", "einhundert"),
        (764, "seven hundred and sixty-four", "siebenhundertvierundsechzig"),
    ],
)
def test_the_demo_spells_numbers_rightly(value, english, german):
    assert number(value) == (english, german)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    for table, name in (("SHA256", "val.en"), ("TOKENISED_SHA256", "val.tok.en")):
        monkeypatch.setattr(fetch_multi30k, table, {name: hashlib.sha256(b"text\n").hexdigest()})
    for name, data in (("raw/val.en.gz", gzip.compress(b"text\n")), ("tok/val.tok.en", b"text\n")):
        (path := tmp_path / "mirror" / name).parent.mkdir(parents=True)
        path.write_bytes(data)
    return tmp_path / "mirror"


def test_fetching_unpacks_raw_text_packs_tokenised_text_and_mends_only_what_is_damaged(tmp_path, mirror):
    packed = tmp_path / "data/tok/val.tok.en.gz"
    fetch_multi30k.fetch_all(mirror.as_uri(), tmp_path / "data")
    packed.write_bytes(packed.read_bytes()[:-4])
    (mirror / "raw/val.en.gz").unlink()
    fetch_multi30k.fetch_all(mirror.as_uri(), tmp_path / "data")
    assert (tmp_path / "data/val.en").read_bytes() == gzip.decompress(packed.read_bytes()) == b"text\n"


@pytest.mark.parametrize(("name", "kept"), [("raw/val.en.gz", "val.en"), ("tok/val.tok.en", "tok/val.tok.en.gz")])
def test_fetching_refuses_another_file(tmp_path, mirror, name, kept):
    (mirror / name).write_bytes(gzip.compress(b"other\n"))
    with pytest.raises(SystemExit, match="checksum differs"):
        fetch_multi30k.fetch_all(mirror.as_uri(), tmp_path / "data")
    assert not (tmp_path / "data" / kept).exists()


def test_the_checksums_are_those_of_the_real_corpus(real_data):
    for name, checksum in fetch_multi30k.SHA256.items():
        assert fetch_multi30k.is_intact(real_data / "multi30k" / name, checksum)
    for name, checksum in fetch_multi30k.TOKENISED_SHA256.items():
        assert fetch_multi30k.is_intact(real_data / "multi30k/tok" / f"{name}.gz", checksum)


def test_a_commands_peak_of_memory_is_its_own():
    small, large = (measure.run([sys.executable, "-c", f"b'x' * ({size} << 20)"]) for size in (0, 100))
    assert small.peak_megabytes < 50 and 100 < large.peak_megabytes < 150  # this process holds torch, and is larger


def test_a_command_is_stopped_at_a_line_and_a_failure_is_told():
    code = "import time; print('ready', flush=True); time.sleep(100)"
    assert measure.run([sys.executable, "-c", code], until="ready").seconds < 50
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        measure.run([sys.executable, "-c", "1 / 0"])


def test_a_vocabulary_that_the_corpus_cannot_fill_is_refused(tmp_path):
    (text := tmp_path / "text").write_text("a small corpus\n")
    with pytest.raises(SystemExit, match="fills only"):
        write_pieces(text, text, 1000, tmp_path)


def test_training_is_compared_with_each_peer(capsys):
    bench_train.print_comparison(Speed(400, 100), {"fast": Speed(200, 400), "small": Speed(100, 200)})
    assert "| fast | 200 | 2.00 | 400 | 0.25 |\n| small | 100 | 4.00 | 200 | 0.50 |" in capsys.readouterr().out


def test_eoles_start_is_not_counted_as_training():
    log = "bsz:  400/ 500/30;  40/ 50 tok/s;\nbsz: 1400/1500/104; 2800/3000 tok/s;\n"
    assert quality_eole.read_steps(log) == [(500, 0.5), (1500, 0.5)]


def test_only_new_changed_and_failed_variants_are_trained(tmp_path, monkeypatch):
    started = []

    def train(keys, out, threads):
        started.append(keys[0])
        if keys[0] == "bad=1":
            sys.exit("diverged")
        out.mkdir()
        return Trained(minutes=1, steps=10, epochs=1, tokens_per_second=2000, valid_loss=3)

    monkeypatch.setattr(quality_variants, "train", train)
    monkeypatch.setattr(quality_variants, "score", lambda out, split, threads: {"val": 20}[split])
    for changing in ("b=1", "b=2"):
        started.clear()
        rows = quality_variants.compare({"a": ["a=1"], "b": [changing], "c": ["bad=1"]}, 1, [1, 2], tmp_path, jobs=1)
    assert started == ["b=2", "bad=1"] * 2
    assert rows[0] == ["a", "10", "2,000", "3.000", "20.0 (20.0, 20.0)"] and rows[2][1] == "failed"


def test_a_variant_needs_a_name():
    assert bench_quality.variant("wide=model.width=512 optim=sgd") == ("wide", ["model.width=512", "optim=sgd"])
    with pytest.raises(argparse.ArgumentTypeError):
        bench_quality.variant("model.width=512")


@pytest.mark.parametrize("name", ["lstm", "gru-no-feeding"])
@pytest.mark.parametrize("trick", bench_tricks.SWITCHES)
def test_a_trick_that_is_switched_off_changes_the_work_and_not_the_result(name, trick):
    model, batch = build(MODELS[name]), token_pairs(random_ids([5, 2]), random_ids([3, 6])).batch(np.arange(2), CPU)
    results, work = [], []
    for switch in (nullcontext, bench_tricks.SWITCHES[trick]):
        with switch(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results.append(torch.autograd.grad(model(batch, 0.1).total, list(model.parameters())))
        work.append(len(profile.events()))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert work[0] != work[1]
