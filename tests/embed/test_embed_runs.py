"""Whole runs of nmt-embed: learning, resuming, ranks and errors."""

import os
import resource
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from embedding import TOPIC_WORDS, TOPICS, count, interrupted, topic_lines, topic_purity
from helpers import CPU, snapshot, write_lines
from processes import assert_all_end, family, started
from safetensors.torch import load_file

import nmt
from nmt.embed.skipgram.model import SkipGram
from nmt.embed.skipgram.replicas import ReplicatedTable
from nmt.embed.swivel.model import Swivel
from nmt.embed.work_folder import WorkFolder
from nmt.io.word_vectors import read_vectors
from nmt.ops.cpu import native
from nmt.parallel.launch import run_ranks

METHODS = {"skipgram": SkipGram, "swivel": Swivel}


@pytest.fixture(autouse=True)
def one_thread():
    """With more threads, Hogwild makes skip-gram nondeterministic."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("text") / "text", topic_lines())


@pytest.fixture
def config(text, tmp_path):
    return nmt.EmbedConfig(input=text, output=str(tmp_path / "vectors.txt"), dim=10, epochs=4, devices="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"skipgram": nmt.SkipGramConfig(noise="shared", negatives=17)},
        {"skipgram": nmt.SkipGramConfig(noise="batch", subsample=0)},
        {"method": "swivel"},
        {"method": "swivel", "swivel": nmt.SwivelConfig(optimizer="adagrad", weighting="paper", shard_size=5)},
        {"method": "swivel", "epochs": 10, "swivel": nmt.SwivelConfig(empty_samples=5)},
    ],
)
def test_words_of_a_topic_become_neighbors(config, tmp_path, options):
    output = nmt.fit_vectors(replace(config, **options))
    assert read_vectors(str(output)).table.shape == (TOPICS * TOPIC_WORDS, 10) and topic_purity(output) > 0.95
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.slow
def test_skip_gram_learns_on_threads_with_and_without_the_kernel(config):
    torch.set_num_threads(2)
    assert topic_purity(nmt.fit_vectors(config)) > 0.95
    with native.using(None):
        assert topic_purity(nmt.fit_vectors(config)) > 0.95


def test_swivels_vector_is_the_sum_of_a_words_row_and_column(config, monkeypatch):
    monkeypatch.setattr(WorkFolder, "clear", lambda self: None)
    table = read_vectors(str(nmt.fit_vectors(replace(config, method="swivel")))).table
    blocks = load_file(next(Path(f"{config.output}.work/checkpoints").glob("tensors-*")))
    sums = [blocks[f"rows/{i % 8}"][0, i // 8] + blocks[f"columns/{i % 8}"][0, i // 8] for i in range(len(table))]
    assert np.array_equal(table, np.stack(sums))


@pytest.mark.parametrize("method", METHODS)
def test_a_stopped_run_resumes_to_the_same_vectors(config, tmp_path, method, monkeypatch, caplog):
    monkeypatch.setattr("nmt.embed.swivel.model._MAX_STEPS_PER_ROUND", 25)
    config = replace(config, method=method)
    uninterrupted = nmt.fit_vectors(replace(config, output=str(tmp_path / "unbroken"))).read_bytes()
    interrupted(config, METHODS[method], after_rounds=2)
    assert not Path(config.output).exists()
    before = snapshot(tmp_path)
    for options, message in [
        ({"dim": 11}, "dim was 10"),
        ({"min_count": 2}, "min_count was 5"),
        ({"input": "x"}, "read x"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            nmt.fit_vectors(replace(config, **options))
    assert snapshot(tmp_path) == before
    with pytest.raises(nmt.UserError, match="unfinished run: the text's checksum was"):
        nmt.fit_vectors(replace(config, input=write_lines(tmp_path / "other", topic_lines(500))))
    assert nmt.fit_vectors(config).read_bytes() == uninterrupted and "Resuming at" in caplog.text
    assert nmt.fit_vectors(replace(config, seed=2)).read_bytes() != uninterrupted


def test_a_run_on_kept_shards_resumes_though_its_pipe_is_consumed(config, tmp_path, caplog):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[Path(config.input).read_text()], daemon=True).start()
    config = replace(config, input=str(pipe), method="swivel", swivel=nmt.SwivelConfig(shards=str(tmp_path / "new")))
    interrupted(config := replace(config, output=str(tmp_path / "new/vectors")), Swivel, after_rounds=1)
    assert topic_purity(nmt.fit_vectors(config)) > 0.95 and "pipe is not read again" in caplog.text


def test_a_full_disk_keeps_the_old_output_and_the_training(config, monkeypatch):
    Path(config.output).write_text("old")
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), WorkFolder.save
    with monkeypatch.context() as patch:
        patch.setattr(WorkFolder, "save", lambda *a: (save(*a), resource.setrlimit(resource.RLIMIT_FSIZE, small)))
        patch.setattr("nmt.embed.loop.log.info", lambda _: None)
        small = (1000, limits[1])
        try:
            with pytest.raises(nmt.UserError, match=r"cannot write .*vectors\.txt: File too large"):
                nmt.fit_vectors(config)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path(config.output).read_text() == "old"
    monkeypatch.delattr(SkipGram, "train_round")
    assert topic_purity(nmt.fit_vectors(config)) > 0.95


def test_swivel_logs_its_cost_and_a_hint_if_it_is_slow(config, caplog, monkeypatch):
    monkeypatch.setattr("nmt.embed.swivel.model._SLOW_RUN_SECONDS", 0)
    interrupted(replace(config, method="swivel"), Swivel, after_rounds=1)
    assert f"Of their {66**2:,} cells, {6 * 11**2} have a count" in caplog.text
    assert "swivel.empty_samples" in caplog.text


def test_what_cannot_fit_or_converge_is_explained(config, monkeypatch, tmp_path):
    for method, rate in [("skipgram", 2), ("swivel", 1e30)]:
        with pytest.raises(nmt.UserError, match="diverged; lower lr"):
            nmt.fit_vectors(replace(config, method=method, lr=rate))
    for method, free in [("skipgram", 100_000), ("swivel", 5000)]:  # the first lacks room only for its negatives
        monkeypatch.setattr("nmt.embed.fit.available_memory", lambda free=free: free)
        with pytest.raises(nmt.UserError, match="GB are free; lower dim"):
            nmt.fit_vectors(replace(config, method=method))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=5000))
    with pytest.raises(nmt.UserError, match="GB free; make room"):
        nmt.fit_vectors(config)
    assert not Path(config.output).exists()


@pytest.fixture(scope="module")
def three_ranks(text, tmp_path_factory):
    """Each job's result on each rank. The jobs share one launch."""
    folder = tmp_path_factory.mktemp("ranks")
    shards = count(folder / "shards", input=text)

    def merge(ranks):
        table = torch.eye(16)[:6].clone()
        replicas = ReplicatedTable(table, np.array([[1e9, 1e-9, 1e-9]] * 2), ranks)
        table[:2, 3] += ranks.rank  # along the first context's vector, which is what curves the loss
        table[2, 5 + ranks.rank] = replicas.touched[:3] = 1
        table[4, 0] = ranks.rank  # not marked, so it is not exchanged
        replicas.merge(1.0)
        block = torch.tensor([ranks.rank])
        ranks.ring_shift(block)
        return table, block

    def visit_shards(ranks):
        swivel, seen = Swivel(nmt.EmbedConfig(method="swivel", dim=10, epochs=2).with_defaults(), shards, ranks), []
        read = swivel._shards.read
        swivel._shards.read = lambda *blocks: (seen[-1].append(blocks), read(*blocks))[1]
        for name, state in swivel.tensors().items():
            state[:, -1] = int(name.partition("/")[2])  # a mark in the row that most blocks leave unused
        while swivel.progress < 1:
            seen.append([])
            swivel.train_round()
            marks = {name: int(state[0, -1, 0]) for name, state in swivel.tensors().items() if name[-1] > "1"}
            assert all(name.endswith(str(mark)) for name, mark in marks.items()) and len(swivel.tensors()) <= 6
        return seen

    run_ranks(lambda ranks: torch.save([merge(ranks), visit_shards(ranks)], folder / str(ranks.rank)), [CPU] * 3)
    merged, visited = zip(*(torch.load(folder / str(index)) for index in range(3)), strict=True)
    return SimpleNamespace(merged=merged, visited=visited)


@pytest.mark.slow
def test_merging_sums_a_rare_words_changes_averages_a_frequent_ones_and_rotates_blocks(three_ranks):
    for index, (table, block) in enumerate(three_ranks.merged):
        assert table[:2, 3].tolist() == pytest.approx([1, 3], abs=1e-3) and table[4, 0] == index
        assert table[2, 5:8].tolist() == pytest.approx([1, 1, 1], abs=1e-3) and block == (index - 1) % 3


def test_swivels_ranks_visit_every_shard_once_an_epoch_and_each_hold_a_part(three_ranks):
    stages = list(zip(*three_ranks.visited, strict=True))
    for epoch in (stages[:3], stages[3:]):
        assert sorted(shard for stage in epoch for local in stage for shard in local) == list(np.ndindex(8, 8))
    for stage in stages:
        for side in range(2):
            assert sum(len({shard[side] for shard in local}) for local in stage) == 8


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_ranks_stop_for_sigterm_and_any_number_of_them_resumes(config, method):
    config = replace(config, method=method, epochs=40, save_minutes=0)
    options = [
        f"{key}={getattr(config, key)}" for key in ("input", "output", "dim", "epochs", "method", "save_minutes")
    ]
    with started("nmt-embed", *options, "devices=2") as process:
        while not WorkFolder(config.output, method).checkpoints.paths():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        ranks = family(process)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM and "Stopped and saved" in process.stderr.read()
    assert_all_end(ranks)
    assert not Path(config.output).exists()
    assert topic_purity(nmt.fit_vectors(replace(config, save_minutes=10))) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("input=blank output=v", "there are no words in blank"),
        ("input=blank output=v method=swivel", "there are no words in blank"),
        ("input=text output=v min_count=9", "fewer than two words occur min_count=9 times"),
        ("input=list output=v min_count=1", "no line has two of the kept words"),
        ("input=missing output=v", "cannot read missing"),
        ("input=text", "give output=FILE"),
        ("output=v", "give input=FILE"),
        ("input=text output=text", "is also read"),
        ("input=text output=.", "is not a file"),
        ("input=text output=v method=glove", "unknown method 'glove'"),
        ("input=text output=v dim=0", "dim must be at least 1"),
        ("input=text output=v swivel.optimizer=adagrad", "swivel.optimizer needs method=swivel"),
        ("input=text output=v skipgram.batch_size=9", "needs skipgram.noise"),
        ("input=text output=v tokenizer=text", "not a SentencePiece model"),
        ("output=v method=swivel swivel.glove_counts=text", "give both"),
        ("output=v method=swivel swivel.shards=missing", "holds no finished shards"),
        ("output=v method=swivel swivel.shards=missing window=2", "window is for counting"),
        ("input=text output=v method=swivel swivel.shards=v", "would be overwritten"),
        ("input=text output=v method=swivel swivel.spark=true swivel.spark_master=locl", "no master 'locl'"),
        ("input=text output=v similarity=missing", "cannot read missing"),
        ("vectors=text dim=3 neighbours=a", "dim is for training"),
        ("vectors=text", "give neighbours, similarity or analogies"),
    ],
)
def test_errors_take_one_line_and_leave_nothing_behind(run, tmp_path, options, message, monkeypatch):
    monkeypatch.setattr("nmt.embed.vocabulary.log.info", lambda _: None)
    for name, lines in {"blank": ["", " "], "text": ["a b"] * 5, "list": ["a", "b"]}.items():
        write_lines(tmp_path / name, lines)
    assert message in run("embed", *options.split(), fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["blank", "list", "text"]


def test_the_command_trains_queries_and_sweeps(run, text, tmp_path):
    printed = run("embed", f"input={text}", "output=new/v.bin", "dim=10", "neighbours=3-0", "top=4", "-m", "seed=1,2")
    assert [line[:5] for line in printed.splitlines()] == ["3-0\t3"] * 8
    assert sorted(path.parent.name for path in tmp_path.glob("new/*/v.bin")) == ["seed=1", "seed=2"]
