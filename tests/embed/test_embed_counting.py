import gzip
import json
import os
import random
import re
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from embedding import count, reference_counts, shard_files, stored_cells, zipf_lines
from helpers import PAIRS, command, snapshot, write_lines
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

import nmt
from nmt.embed.prepared import read_manifest
from nmt.embed.swivel import shards
from nmt.embed.swivel.external_sort import KeyedCounts, external_sort
from nmt.embed.swivel.shards import ShardedMatrix
from nmt.embed.vocabulary import WordVocab

LINES = zipf_lines(900)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("text") / "text", LINES)


@pytest.fixture(scope="module")
def counted(text, tmp_path_factory):
    return count(tmp_path_factory.mktemp("counted"), input=text)


def write_glove(folder, kept, cells):
    """As GloVe's tools would, but with the words and the records in any order."""
    words, records = list(kept), list(cells.items())
    random.Random(0).shuffle(words)
    random.Random(0).shuffle(records)
    ids = {word: number for number, word in enumerate(words, 1)}
    (folder / "glove").write_bytes(b"".join(struct.pack("<iid", ids[a], ids[b], value) for (a, b), value in records))
    vocabulary = write_lines(folder / "vocab", [f"{word} {kept[word]}" for word in words])
    return {"glove_counts": str(folder / "glove"), "glove_vocab": vocabulary}


@pytest.mark.parametrize(("window", "min_count", "shard_size"), [(10, 5, 4096), (1, 1, 7), (23, 30, 1)])
def test_the_shards_hold_what_a_reference_count_finds(text, tmp_path, window, min_count, shard_size):
    count(tmp_path, {"shard_size": shard_size}, input=text, window=window, min_count=min_count)
    (kept, cells), words = reference_counts(LINES, window, min_count), WordVocab.load(tmp_path)
    assert list(zip(words.words, words.counts, strict=True)) == list(kept.items())
    assert stored_cells(tmp_path) == pytest.approx(cells, rel=1e-6 if window <= 16 else 2e-5)
    totals = [sum(cells[word, other] for other in kept) for word in kept]
    np.testing.assert_allclose(ShardedMatrix(tmp_path).totals, [totals, totals], rtol=1e-5)
    assert ShardedMatrix(tmp_path).grid.side <= shard_size


def test_max_words_keeps_the_most_frequent(text, tmp_path):
    assert WordVocab.load(count(tmp_path, input=text, max_words=101)).words == list(reference_counts(LINES)[0])[:101]


@pytest.mark.slow
def test_little_memory_and_few_open_files_give_the_same_shards(tmp_path, monkeypatch):
    text = write_lines(tmp_path / "text", LINES[:300])
    counted = count(tmp_path / "at once", input=text)
    monkeypatch.setattr("nmt.embed.vocabulary._BATCH_CHARS", 100)  # dozens of runs of words, and hundreds of cells
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 8, limits[1]))  # noqa: PTH208
    try:
        folder = count(tmp_path / "in parts", input=text, memory_mb=0.01)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert shard_files(folder) == shard_files(counted)
    assert not (folder / "scratch").exists()


@pytest.mark.slow
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9)), max_size=9), max_size=40), st.integers(2, 20)
)
def test_the_external_sort_gives_each_key_once_in_order(tmp_path_factory, parts, capacity):
    arrays = (KeyedCounts(*np.array(part, np.int64).reshape(-1, 2).T) for part in parts)
    actual = [
        pair
        for sums in external_sort(arrays, tmp_path_factory.mktemp("t"), capacity)
        for pair in zip(*sums, strict=True)
    ]
    entries = [entry for part in parts for entry in part]
    assert actual == [(key, sum(n for other, n in entries if other == key)) for key in sorted(dict(entries))]


def test_text_as_people_save_it_gives_the_same_shards(counted, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(("\ufeff" + "\r\n\r\n".join(LINES[:400])).encode()))
    (tmp_path / "b").write_text("\n".join(f" \ufeff {line}\t".replace(" ", " \u00a0") for line in LINES[400:]), "utf-8")
    count(tmp_path / "shards", input=[tmp_path / "a.gz", tmp_path / "b"])
    assert shard_files(tmp_path / "shards") == shard_files(counted)


@pytest.mark.slow
def test_a_pipe_is_counted(counted, tmp_path):
    done = command("nmt-embed", "input=-", "method=swivel", f"swivel.shards={tmp_path}", input="\n".join(LINES))
    assert re.search(r"It takes [\d.]+ MFLOP", done.stderr) and shard_files(tmp_path) == shard_files(counted)


def test_text_can_be_split_into_words_or_subwords(trained, tmp_path):
    text = write_lines(tmp_path / "text", ["The dog's bone, the DOG's!", "狗跑"])
    words = WordVocab.load(count(tmp_path / "words", input=text, min_count=1, split="words", lowercase=True))
    assert words.words == ["dog's", "the", "!", ",", "bone", "狗", "跑"]
    lines = [source for source, _ in PAIRS[:50]]
    pieces = SentencePieceProcessor(str(trained / "tokenizer.model")).encode(lines, out_type=str)
    for number, tokenizer in enumerate((trained, trained / "tokenizer.model")):
        count(tmp_path / str(number), input=write_lines(tmp_path / "text", lines), tokenizer=str(tokenizer))
        assert stored_cells(tmp_path / str(number)) == pytest.approx(reference_counts(list(map(" ".join, pieces)))[1])


def test_a_glove_file_of_the_same_counts_gives_the_same_shards(counted, tmp_path):
    count(tmp_path / "shards", write_glove(tmp_path, *reference_counts(LINES)), memory_mb=0.1)
    assert shard_files(tmp_path / "shards") == shard_files(counted)


def test_glove_words_that_are_not_kept_leave_the_totals(tmp_path):
    cells = {("a", "b"): 2.5, ("b", "a"): 1.0, ("a", "rare"): 7.0, ("rare", "b"): 9.0}
    folder = count(tmp_path / "shards", write_glove(tmp_path, {"a": 9, "b": 8, "rare": 1}, cells))
    assert stored_cells(folder) == {("a", "b"): 2.5, ("b", "a"): 1.0}
    assert ShardedMatrix(folder).totals.tolist() == [[2.5, 1.0], [1.0, 2.5]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("glove", struct.pack("<iid", 1, 2, 1)[:-3], "13 bytes into a record.*truncated"),
        ("glove", struct.pack("<iidiid", 1, 2, 1, 0, 1, 1), r"record 2 has the ids \[0, 1\].*from 1 to 2"),
        ("glove", struct.pack("<iid", 1, 3, 1), "out of the range"),
        ("glove", struct.pack("<iid", 1, 2, float("nan")), "record 1 has the count nan"),
        ("glove", struct.pack("<iid", 1, 2, 0), "no two of the kept words"),
        pytest.param("glove", struct.pack("<iid", 1, 2, 1e12) * 13, "word 1 that sum to over", id="cell-overflow"),
        pytest.param("vocab", b"a 999999999999999\n" * 10_000, "counts that sum to over", id="word-overflow"),
        ("glove", b"", "glove is empty"),
        ("vocab", b"a 9\nb\n", "line 2 is not a word and its count"),
        ("vocab", b"a 9\rb 8\r", "CR alone"),
        ("vocab", b"\n", "vocab is empty"),
    ],
)
def test_bad_glove_files_are_explained(tmp_path, name, content, message):
    options = write_glove(tmp_path, {"a": 9, "b": 8}, {("a", "b"): 1})
    (tmp_path / name).write_bytes(content)
    with pytest.raises(nmt.UserError, match=message):
        count(tmp_path / "shards", options)
    assert not read_manifest(tmp_path / "shards", shards.KIND)


@pytest.fixture(scope="module")
def spark():
    session_class = pytest.importorskip("pyspark.sql").SparkSession
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    with pytest.MonkeyPatch.context() as patch:  # Java's optimizing compiler would take longer than the jobs do
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
        yield session_class


@pytest.mark.slow
def test_spark_writes_the_same_shards(spark, counted, tmp_path, monkeypatch):
    monkeypatch.setattr("nmt.embed.swivel.spark._CELLS_PER_RANGE", 20_000)
    first, second = tmp_path / "a [1], {b}.txt", tmp_path / "folder/below/b.gz"
    second.parent.mkdir(parents=True)
    first.write_text("\ufeff" + "\r\n".join(line.replace(" ", "\r", 1) for line in LINES[:400]), "utf-8")
    second.write_bytes(gzip.compress("\n".join(LINES[400:]).encode()))
    count(tmp_path / "shards", {"spark": True}, input=[first, f"file://{tmp_path}/folder"], memory_mb=0.5)
    assert shard_files(tmp_path / "shards") == shard_files(counted)
    assert spark.getActiveSession() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [("latin", "latin is not utf-8 text"), ("wide", "looks like UTF-16"), ("missing", "Spark.*missing")],
)
def test_sparks_failures_take_one_line(spark, tmp_path, name, message):
    (tmp_path / "latin").write_bytes("un été\n".encode("latin-1"))
    (tmp_path / "wide").write_bytes("a dog\n".encode("utf-16-le"))
    with pytest.raises(nmt.UserError, match=message) as raised:
        count(tmp_path / "shards", {"spark": True}, input=str(tmp_path / name))
    assert len(str(raised.value)) < 500 and not read_manifest(tmp_path / "shards", shards.KIND)


def test_shards_that_a_kill_left_unfinished_are_rejected_and_then_counted_again(text, counted, tmp_path, monkeypatch):
    killed, finish = tmp_path / "killed", shards.PreparedWriter.finish
    with monkeypatch.context() as patch:
        patch.setattr(shards.PreparedWriter, "finish", lambda *a, **k: (shutil.copytree(live, killed), finish(*a, **k)))
        count(live := tmp_path / "live", input=text)
    assert shard_files(killed) == shard_files(counted)  # only the manifest is unfinished
    with pytest.raises(nmt.UserError, match="no finished shards"):
        count(killed, output=str(tmp_path / "vectors"))
    assert read_manifest(count(killed, input=text), shards.KIND)


def test_a_full_disk_is_named_and_leaves_nothing_half_written(text, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(nmt.UserError) as raised:
            count(tmp_path, input=text)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {tmp_path}: File too large" in str(raised.value)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock", "manifest.json"}
    assert not read_manifest(tmp_path, shards.KIND)


def test_finished_shards_are_used_again_and_never_replaced(text, counted, tmp_path):
    before = snapshot(counted)
    count(counted, input=text)
    with pytest.raises(nmt.UserError, match="window was 10, and is now 3"):
        count(counted, input=text, window=3)
    with pytest.raises(nmt.UserError, match="the input may have changed"):
        count(counted, input=write_lines(tmp_path / "text", LINES[1:]))
    with pytest.raises(nmt.UserError, match="already holds text"):
        count(tmp_path, input=text)
    assert snapshot(counted) == before


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("cells.bin", lambda content: content[:-8], "damaged: cells.bin has"),
        ("cells.bin", lambda content: b"\xff" * 4 + content[4:], "cells.bin is damaged"),
        ("starts.bin", lambda content: content[::-1], "damaged"),
        ("manifest.json", lambda content: content.replace(b'version": 2', b'version": 3'), "upgrade nmt"),
        ("manifest.json", lambda content: content.replace(b'"blocks": 8', b'"blocks": 0'), "damaged"),
    ],
)
def test_damaged_shards_are_explained(counted, tmp_path, name, corrupt, message):
    path = Path(shutil.copytree(counted, tmp_path / "shards"), name)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(nmt.UserError, match=message):
        count(path.parent, output=str(tmp_path / "vectors"), dim=2, epochs=1, devices="cpu")


def test_shards_of_version_1_open(tmp_path):
    files = {
        "words.txt": b"a 9\nb 8\nc 7\n",
        "cells.bin": struct.pack("<HHfHHf", 1, 0, 2.5, 0, 1, 0.5),
        "starts.bin": struct.pack("<5q", 0, 0, 1, 2, 2),
        "totals.bin": struct.pack("<6d", 0, 0.5, 2.5, 0, 2.5, 0.5),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    manifest = {"format_version": 1, "kind": "shards", "finished": True, "checksum": "0", "words": 3, "blocks": 2}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"sizes": {k: len(v) for k, v in files.items()}}))
    assert stored_cells(tmp_path) == {("c", "b"): 2.5, ("b", "c"): 0.5}
    assert count(tmp_path, output=str(tmp_path / "vectors"), dim=2, epochs=1).read_text().startswith("3 2\na ")
    (tmp_path / "cells.bin").write_bytes(b"\xff" * 4 + files["cells.bin"][4:])
    with pytest.raises(nmt.UserError, match=r"cells\.bin has ids out of range"):
        stored_cells(tmp_path)
