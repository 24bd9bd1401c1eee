import argparse
import ast
import gzip
import hashlib
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, PAIRS, build, random_ids, small_run, token_pairs, write_lines
from pretrained import checkpoint
from torch.testing import assert_close

import nmt
from nmt.formats.model_folder import load_spec, save_model
from tools import fetch_multi30k
from tools.bench.__main__ import MODULES, main, parser_for
from tools.bench.measure import run_command
from tools.bench.peers.training import Speed, prepare_corpus
from tools.bench.quality import equal_time, variants
from tools.bench.quality.multi30k import Trained
from tools.bench.system.ablation import ABLATIONS
from tools.bench.train.transformer import print_comparison
from tools.demo_data import number

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("value", "english", "german"),
    [
        (17, "seventeen", "siebzehn"),
        (31, "thirty-one", "einunddreißig"),
        (100, "one hundred", "einhundert"),
        (764, "seven hundred and sixty-four", "siebenhundertvierundsechzig"),
    ],
)
def test_the_demo_spells_numbers_correctly(value, english, german):
    assert number(value) == (english, german)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    for table, name in (("SHA256", "val.en"), ("TOKENIZED_SHA256", "val.tok.en")):
        monkeypatch.setattr(fetch_multi30k, table, {name: hashlib.sha256(b"text\n").hexdigest()})
    for name, data in (("raw/val.en.gz", gzip.compress(b"text\n")), ("tok/val.tok.en", b"text\n")):
        (path := tmp_path / "mirror" / name).parent.mkdir(parents=True)
        path.write_bytes(data)
    return tmp_path / "mirror"


def test_fetching_unpacks_raw_text_packs_tokenized_text_and_repairs_only_what_is_damaged(tmp_path, mirror):
    packed = tmp_path / "data/tok/val.tok.en.gz"
    fetch_multi30k.fetch_all(mirror.as_uri(), tmp_path / "data")
    packed.write_bytes(packed.read_bytes()[:-4])
    (mirror / "raw/val.en.gz").unlink()
    fetch_multi30k.fetch_all(mirror.as_uri(), tmp_path / "data")
    assert (tmp_path / "data/val.en").read_bytes() == gzip.decompress(packed.read_bytes()) == b"text\n"


@pytest.mark.parametrize(("name", "kept"), [("raw/val.en.gz", "val.en"), ("tok/val.tok.en", "tok/val.tok.en.gz")])
def test_fetching_rejects_a_wrong_checksum(tmp_path, mirror, name, kept):
    (mirror / name).write_bytes(gzip.compress(b"other\n"))
    with pytest.raises(SystemExit, match="checksum differs"):
        fetch_multi30k.fetch_all(mirror.as_uri(), tmp_path / "data")
    assert not (tmp_path / "data" / kept).exists()


def test_the_checksums_are_those_of_the_real_corpus(real_data):
    for name, checksum in fetch_multi30k.SHA256.items():
        assert fetch_multi30k.is_intact(real_data / "multi30k" / name, checksum)
    for name, checksum in fetch_multi30k.TOKENIZED_SHA256.items():
        assert fetch_multi30k.is_intact(real_data / "multi30k/tok" / f"{name}.gz", checksum)


def test_the_list_of_subcommands_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tools.bench", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"^  (\S+)  +\S", result.stdout, re.M) == list(MODULES)
    assert "argparse" in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize(("argv", "cause"), [("trian", "did you mean train?"), ("train --steps 2", "at least 3")])
def test_a_bad_subcommand_or_flag_is_one_line(argv, cause, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(argv.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("name", MODULES)
def test_a_subcommand_prints_its_method_and_declares_the_flags_that_it_reads(name):
    module = import_module(MODULES[name])
    assert module.__doc__.strip() in parser_for(name).format_help()
    declared = {flag.lstrip("-").replace("-", "_") for flag, _ in module.FLAGS}
    assert set(re.findall(r"\bargs\.(\w+)", Path(module.__file__).read_text())) <= declared


def test_the_names_that_the_benchmarks_patch_exist():
    nodes = (node for path in (ROOT / "tools").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "patch"]
    assert len(calls) >= 5
    for call in calls:
        pkgutil.resolve_name(call.args[0].value)


def test_the_benchmark_commands_in_the_manual_parse():
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")))
    commands = re.findall(r"(?:python -m tools\.|`)bench ([a-z][^`#\n]*)", pages)
    assert len(commands) > 20
    for name, *flags in map(shlex.split, commands):
        parser_for(name).parse_args(flags)


def test_a_commands_peak_memory_excludes_its_parents():
    small, large = (run_command([sys.executable, "-c", f"b'x' * ({size} << 20)"]) for size in (0, 100))
    assert small.peak_megabytes < 50 and 100 < large.peak_megabytes < 150  # this process holds torch, and is larger


def test_a_command_is_stopped_at_a_line_and_a_failure_is_reported():
    code = "import time; print('ready', flush=True); time.sleep(100)"
    assert run_command([sys.executable, "-c", code], until="ready").seconds < 50
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        run_command([sys.executable, "-c", "1 / 0"])


def test_a_vocabulary_that_the_corpus_cannot_fill_is_rejected(tmp_path):
    (text := tmp_path / "text").write_text("a small corpus\n")
    with pytest.raises(SystemExit, match="fills only"):
        prepare_corpus(text, text, 1000, tmp_path)


def test_training_is_compared_with_each_peer(capsys):
    print_comparison(Speed(400, 100), {"fast": Speed(200, 400), "small": Speed(100, 200)})
    assert "| fast | 200 | 2.00 | 400 | 0.25 |\n| small | 100 | 4.00 | 200 | 0.50 |" in capsys.readouterr().out


def test_eoles_start_is_not_counted_as_training():
    log = "bsz:  400/ 500/30;  40/ 50 tok/s;\nbsz: 1400/1500/104; 2800/3000 tok/s;\n"
    assert equal_time.read_steps(log) == [(500, 0.5), (1500, 0.5)]


def test_only_new_changed_and_failed_variants_are_trained(tmp_path, monkeypatch, capsys):
    started = []

    def train(options, out, threads):
        started.append(options[0])
        if options[0] == "bad=1":
            sys.exit("diverged")
        out.mkdir()
        return Trained(minutes=1, steps=10, epochs=1, tokens_per_second=2000, valid_loss=3)

    monkeypatch.setattr(variants, "train", train)
    monkeypatch.setattr(variants, "score", lambda out, split, threads: {"val": 20}[split])
    for changing in ("b=1", "b=2"):
        started.clear()
        capsys.readouterr()
        variants.compare({"a": ["a=1"], "b": [changing], "c": ["bad=1"]}, [1, 2], tmp_path, jobs=1)
    assert started == ["b=2", "bad=1"] * 2
    table = capsys.readouterr().out
    assert "| a | 10 | 2,000 | 3.000 | 20.0 (20.0, 20.0) |" in table and "| c | failed |" in table


def test_a_variant_needs_a_name():
    assert variants.parse_variant("wide=model.width=512 optim=sgd") == ("wide", ["model.width=512", "optim=sgd"])
    with pytest.raises(argparse.ArgumentTypeError):
        variants.parse_variant("model.width=512")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru-no-feeding"])
@pytest.mark.parametrize("ablation", ABLATIONS)
def test_an_ablation_changes_the_work_and_not_the_result(name, ablation):
    model, batch = build(MODELS[name]), token_pairs(random_ids([5, 2]), random_ids([3, 6])).batch(np.arange(2), CPU)
    results, work = [], []
    for context in (nullcontext, ABLATIONS[ablation]):
        with context(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results.append(torch.autograd.grad(model(batch, 0.1).total, list(model.parameters())))
        work.append(len(profile.events()))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert work[0] != work[1]


# It logs as eole and OpenNMT-py do, and "translates" by copying.
MOCK_PEER = """#!/bin/sh
[ "$1" = predict ] && exec cp input output
echo "tgt vocab size = 400"
for step in 1 2 3; do echo "bsz: 400/ 500/30; 800/1000 tok/s;"; done
"""
# Each subcommand at a tiny size, and a pattern in its output. All of them are run in `bench_folder`.
TINY_RUNS = {
    "decode --model t5 --lines 4 --cases single --repeats 1 --chart chart.svg": r"\| CTranslate2 int8 .* 1.00",
    "decode-gpu --device cpu --model transformer_tiny --vocab-size 400 --training-pairs 200 --minutes 0.01 --lines 2 "
    "--batch-sizes 2": r"\| beam 4, one sentence at a time \| \d",
    "decode-large --pieces trained/tokenizer.model --vocabulary 600 --width 16 --layers 1 --lines 2 --length 3 "
    "--cases greedy --batch-sizes 2 --repeats 1": r"\| CTranslate2 \| [\d,.]+ \| 1.00 \|",
    "host trained --lines 50 --repeats 1": r"\| 1 core\(s\) .* 1.00",
    "length --model universal_tiny --repeats 1": r"\| 32 \| 4 \| ",
    "glossary trained --repeats 1": r"\| invented \| (\d+) \| \d+ \| \1 \|",
    "extension --model trained --prefix= --lines 3 --repeats 1": r"\| examples/t5_memory.py \| [\d,]+ \| \d",
    "shortlist --model trained --prefix= --corpus pairs.tsv --beams 1 --repeats 1": r"\| 1 \| [\d,]+ \| [\d,]+ \| \d",
    "student trained --options train.max_steps=2 --repeat 1 --repeats 1": r"\| teacher, defaults .* \| 1.0 \|",
    "speculative corrector --input multi30k/val.en --repeats 1": r"(?s)\| all .* \| 3 of 3 \|.*An essay",
    "correct corrector --lines 2": r"(?s)\| dev, min_confidence .*\| test, min_confidence .*\| 0 \| \d",
    "edit-types": r"\| ORTH \| 1 \| 100.0% ",
    "train --eole peer --model transformer_tiny --vocab-size 400 --batch-tokens 64 --steps 3 --repeats 1": (
        r"\| eole fp32, 4 × 16 \| 1,000 "
    ),
    "train-lstm --opennmt peer --vocab-size 400 --batch-size 2 --steps 3 --repeats 1": r"\| nmt, tied \| \d",
    "loader pairs.tsv --vocab-size 400 --batch-tokens 256 --epochs 1": r"\| 256 \| [\d,]+ \| [\d.]+%",
    "loader multi30k/train.en --noise": r"\d target tokens/s",
    "embed gensim epochs=1 --seeds 1": r"\| Swivel \| \d",
    "embed count --words 100": r"\| 900 \| ",
    "presets transformer_tiny --batch-tokens 64 --sentences 2 --steps 1 --repeats 1": r"_tiny \| \w+ \| \d",
    "devices train decode split --model trained --optim adam --batch-tokens 64 --steps 20 --repeats 1": (
        "All runs gave the same"
    ),
    "scale --model trained --pairs 500 --lines 5": r"(?s)\| 500 \| \d.*\| 5 \| \d",
    "ablation --model lstm --batch-size 2 --steps 1 --repeats 1": r"\| without batching \| \d",
    "quality --models transformer_tiny --epochs 0.1": r"\| transformer_tiny \| \d",
    "equal-time --eole peer --minutes 0.025 --trial-steps 2": r"\| eole, .* \| 0.03 \| 3 \|",
    "recipe": r"length penalty.*\n.*\n\| [01]",
    "variants tiny=model=transformer_tiny --minutes 0.01": r"\| tiny \| \d",
    "vectors --epochs 1 --seeds 1 --jobs 1": r"\| skip-gram, words of other English \| \d",
    "fine-tuning trained multi30k/val.en multi30k/val.de pairs.tsv val.tsv --pairs 8 --epochs 1": r"\| default \| \d",
    "clean --foreign ntrex/news.en --stream 700 --hashes 9000": r"(?s)\| copy \| 20 \| 0.0% .*700 pairs.*9,000 hashes",
    "copying trained": r"\| at the end \| 3 \| \d+%",
    "text trained --pairs multi30k/val.en multi30k/val.de --speed multi30k/val.en --repeats 1": r"raw=true .* 1.00 \|",
    "documents --files page.html --speed page.html --model trained --repeats 1": (
        r"(?s)\| html \| 1 \| 0 \| 1 \| 1 \| 1 \|.*\| HTML \| \d"
    ),
    "markup trained --source-prefix= --repeats 1": r"(?s)dev-glossary: \d of 3 tags.*\| tagged \| 3 of 3 \|",
    "export trained --beams 1": r"(?s)\| transformers .* 3 of 3 \|.*\| ctranslate2 .* 3 of 3 \|",
    "pretrained --models t5 --lines 1": r"(?s)\| t5 \| \d.*\| 4 \| \d of 1 \|",
}


@pytest.fixture(scope="module")
def bench_folder(tmp_path_factory, trained, short_corpus):
    """A tiny data folder with the layout of $NMT_DATA, with models and a mock peer."""
    folder = tmp_path_factory.mktemp("bench")
    for name in ("multi30k/tok", "ntrex", "english", "word-eval", "jfleg", "cweb", "wmt-news", "markup"):
        (folder / name).mkdir(parents=True)
    splits = {"train": PAIRS[:300], "val": PAIRS[300:303], "test_2016_flickr": PAIRS[303:306]}
    for side, language in enumerate(("en", "de")):
        for split, pairs in splits.items():
            write_lines(folder / f"multi30k/{split}.{language}", lines := [pair[side] for pair in pairs])
            packed = gzip.compress("\n".join(lines[:3]).encode())
            (folder / f"multi30k/tok/{split}.lc.norm.tok.{language}.gz").write_bytes(packed)
        for name in ("dev-glossary", "dev-eurlex"):
            lines = (re.sub(r"\w+", r'<g id="1">\g<0></g>', pair[side], count=1) for pair in splits["val"])
            write_lines(folder / f"markup/{name}.{language}", lines)
        write_lines(folder / f"ntrex/news.{language}", [pair[side] for pair in PAIRS[:4]])
    for name, split in (("pairs.tsv", "train"), ("val.tsv", "val")):
        write_lines(folder / name, map("\t".join, splits[split]))
    (folder / "english/text.gz").write_bytes(gzip.compress((folder / "multi30k/train.en").read_bytes()))
    write_lines(folder / "word-eval/wordsim353.tsv", ["one\ttwo\t9", "one\tthe\t1", "two\tand\t2"])
    write_lines(folder / "word-eval/questions-words.txt", [": numbers", "one two three four"])
    for name in product(("dev", "test"), ("src", "ref0", "ref1", "ref2", "ref3")):
        (folder / "jfleg" / ".".join(name)).symlink_to(folder / "multi30k/val.en")
    for part in "GS":
        m2 = b"S the dog runs\nA 0 1|||R:ORTH|||The|||REQUIRED|||-NONE-|||0\n"
        (folder / f"cweb/{part}.dev.m2.gz").write_bytes(gzip.compress(m2))
    (folder / "wmt-news/dev.tsv.gz").write_bytes(gzip.compress((folder / "val.tsv").read_bytes()))
    save_model(folder / "corrector", replace(spec := load_spec(trained), corrects=True), spec.build())
    (folder / "page.html").write_text("<h1>A dog</h1><p>The <b>cat</b> sleeps.</p>")
    (folder / "peer").write_text(MOCK_PEER)
    (folder / "peer").chmod(0o755)
    (folder / "trained").symlink_to(trained)
    (folder / "t5").symlink_to(checkpoint("t5"))
    config = small_run(short_corpus, folder / "lstm", max_steps=1)
    config.model = MODELS["lstm"]
    nmt.fit(config)
    return folder


def test_every_subcommand_has_a_tiny_run():
    assert {command.split()[0] for command in TINY_RUNS} == set(MODULES)


@pytest.mark.slow
@pytest.mark.parametrize("command", TINY_RUNS, ids=lambda command: command.split()[0])
def test_a_subcommand_runs_at_a_tiny_size(command, bench_folder):
    path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    env = os.environ | {"NMT_DATA": str(bench_folder), "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    argv = [sys.executable, "-m", "tools.bench", *command.split()]
    result = subprocess.run(argv, cwd=bench_folder, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and re.search(TINY_RUNS[command], result.stdout), result.stdout + result.stderr
