"""Two torchrun launches on loopback. Starting them is slow, so one pair makes all the runs that the tests read."""

import json
import pickle
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import node
import pytest
from embedding import topic_lines, topic_purity
from helpers import MODELS, PAIRS, events, model_weights, small_run, write_lines
from processes import two_nodes
from sacrebleu import corpus_bleu
from safetensors.torch import load_file
from torch.testing import assert_close

import nmt

# Adam divides a gradient by its own size, so with a tiny eps it would blow up one that is all rounding error.
OPTIMIZERS = {"adam": nmt.AdamConfig(eps=1e-5), "yellowfin": nmt.YellowFinConfig(window=2)}
ARCHITECTURES = ("transformer", "lstm", "universal", "universal-act", "example")
EQUAL_TO_ONE_RANK = [f"{model} with {optim}" for model in ARCHITECTURES for optim in OPTIMIZERS]
EQUAL_TO_ONE_RANK += ["micro-batches", "one pair", "three pairs", "joined", "noisy", "frozen rows"]
WITH_MUON = ("muon", "no shared memory", "two machines")
EQUAL_TO_ONE_RANK += [*WITH_MUON, "fp16 with clipping"]
VECTOR_METHODS = ("skipgram", "swivel")
pytestmark = pytest.mark.slow


def plan_runs(corpus, short_corpus, trained, folder):
    def run(name, model=None, data=(), **loop):
        loop = {"max_steps": 10, "log_every": 5, "valid_metric": "loss"} | loop
        config = small_run(corpus if name in ("routed", "fine-tuned") else short_corpus, folder / name, **loop)
        own = {"tokenizer": str(trained / "tokenizer.model"), "batch_tokens": 256} | dict(data)
        config.data = replace(config.data, **own)
        return replace(config, model=MODELS[model].replace(dropout=0.0) if model else config.model)

    noisy = nmt.CorpusConfig(clean=str(short_corpus / "train.en"), weight=4)  # more than one shard
    one_line = nmt.CorpusConfig(path=write_lines(folder / "one line", ["\t".join(PAIRS[0])]))
    runs = {
        f"{model} with {optim}": replace(run(f"{model} with {optim}", model, max_steps=20), optim=OPTIMIZERS[optim])
        for model in ARCHITECTURES
        for optim in OPTIMIZERS
    }
    # SGD with no clipping, unlike Adam, shows a gradient of the wrong size.
    sgd = nmt.SGDConfig(lr=0.1, clip_norm=0, schedule="constant", warmup_steps=0)
    for name, data, loop in [
        ("micro-batches", {}, {"micro_batch_tokens": 60}),
        ("one pair", {"batch_size": 1, "valid": one_line}, {}),
        ("three pairs", {"batch_size": 3, "valid": one_line}, {}),
        ("joined", {}, {}),
        ("noisy", {"train": noisy}, {"edit_weight": 2}),
        ("frozen rows", {}, {}),
    ]:
        runs[name] = replace(run(name, "transformer", data, **loop), optim=sgd)
    vectors = [" ".join([word, *map(str, range(row, row + 16))]) for row, word in enumerate(("the", "baker", "hat"))]
    runs["frozen rows"].vectors = nmt.VectorsConfig(src=write_lines(folder / "vectors", vectors), freeze=True)
    nmt.fit(replace(runs["joined"], train=replace(runs["joined"].train, max_steps=5)))
    runs |= {name: run(name, average_decay=0.9) for name in ("unbroken", "interrupted", "poisoned")}
    runs["resumed"] = runs["interrupted"]
    runs["by the clock"] = run("by the clock", max_steps=None, max_minutes=0.01)
    runs["fp16"] = replace(run("fp16"), precision="fp16")
    runs |= {name: replace(run(name, max_steps=16), optim="muon") for name in ("drifting", "unlike devices")}
    runs |= {name: replace(run(name, "transformer"), optim=nmt.MuonConfig(eps=1e-5)) for name in WITH_MUON}
    clipped = replace(run("fp16 with clipping", "transformer"), optim=replace(sgd, clip_norm=0.1))
    runs["fp16 with clipping"] = replace(clipped, precision="fp16")
    runs["routed"] = replace(run("routed", micro_batch_tokens=100), model=nmt.CustomConfig(node.Routed))
    tuned = run("fine-tuned", data={"tokenizer": None}, max_steps=1, micro_batch_tokens=100)
    runs["fine-tuned"] = replace(tuned, init=str(trained), model="transformer_small", optim=nmt.AdamConfig(lr=1e-5))
    runs["no data"] = run("no data", data={"train": nmt.CorpusConfig(path=write_lines(folder / "blank", [""]))})
    text = write_lines(folder / "topics", topic_lines())
    for method in VECTOR_METHODS:
        keys = {"method": method, "dim": 10, "epochs": 4, "devices": "cpu"}
        runs[method] = nmt.EmbedConfig(input=text, output=str(folder / method), **keys)
    faults = ("unshared", "slow save", "full disk", "failed validation", "killed")
    return runs | {name: run(name, save_every=2, micro_batch_tokens=100) for name in faults}


@pytest.fixture(scope="module")
def nodes(corpus, short_corpus, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    runs = plan_runs(corpus, short_corpus, trained, folder)
    (folder / "runs").write_bytes(pickle.dumps(runs))
    with two_nodes(folder, node.__file__, folder) as launches:
        statuses = [launches[1].wait(400), launches[0].wait(60)]  # if node 1 crashes early, node 0 waits for it
    logs = [(folder / f"stderr {index}").read_text() for index in range(2)]
    assert (folder / "killed/checkpoints").exists(), logs

    def seen(name, key):
        return [json.loads((folder / f"{name}.{rank}.json").read_text())[key] for rank in range(2)]

    return SimpleNamespace(folder=folder, runs=runs, seen=seen, statuses=statuses, logs=logs, ended=time.time())


@pytest.mark.parametrize("name", EQUAL_TO_ONE_RANK)
def test_two_ranks_give_one_ranks_weights_and_events(nodes, tmp_path, name):
    alone = nmt.fit(replace(nodes.runs[name], out=str(tmp_path)))
    shared, own = model_weights(nodes.folder / name), model_weights(alone)
    assert_close(shared, own, rtol=0, atol=5e-4)  # rounding may put one ReLU on its other side, and so move a few
    assert all((shared[key] - own[key]).abs().mean() < 1e-5 for key in own)
    ignored = {"event": 0, "padding": 0, "best": 0, "samples": 0}
    for kind, count in (("log", 0), ("valid", -1)):
        for ours, theirs in zip(events(nodes.folder / name, kind)[count:], events(alone, kind)[count:], strict=True):
            assert ours | ignored == pytest.approx(theirs | ignored, rel=1e-3)


@pytest.mark.parametrize("name", ["micro-batches", "muon", "no shared memory"])
def test_a_run_on_two_ranks_resumes_on_one(nodes, tmp_path, name):
    config = replace(nodes.runs[name], train=nmt.LoopConfig(max_steps=15, valid_metric="loss"))
    moved = nmt.fit(replace(config, out=str(shutil.copytree(config.out, tmp_path / "moved"))))
    nmt.fit(replace(nodes.runs[name], out=str(tmp_path / "alone")))
    alone = nmt.fit(replace(config, out=str(tmp_path / "alone")))
    assert_close(model_weights(moved), model_weights(alone), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "name",
    ["unbroken", "joined", "frozen rows", "poisoned", "by the clock", "fp16", "routed", "slow save", "unlike devices"],
)
def test_the_ranks_end_with_the_same_weights_and_never_the_same_dropout(nodes, name):
    assert nodes.seen(name, "error") == [None, None]
    first, second = nodes.seen(name, "checksums")
    assert first == second
    first, second = nodes.seen(name, "draws")
    assert set(first).isdisjoint(second)


@pytest.mark.parametrize("name", ["transformer with adam", "joined", "muon", "no shared memory"])
def test_a_machines_ranks_shard_the_optimizer_state(nodes, name):
    first, second = nodes.seen(name, "stateful")
    assert first and second and sorted(first + second) == sorted(model_weights(nodes.folder / name))


@pytest.mark.parametrize("name", ["transformer with yellowfin", "two machines"])
def test_optimizer_state_is_not_sharded_for_yellowfin_or_across_nodes(nodes, name):
    assert list(map(sorted, nodes.seen(name, "stateful"))) == [sorted(model_weights(nodes.folder / name))] * 2


def test_machines_that_round_differently_are_resynchronized(nodes):
    first, second = nodes.seen("drifting", "checksums")
    assert first[-2] != second[-2] and first[-1] == second[-1]


@pytest.mark.parametrize("method", VECTOR_METHODS)
def test_two_machines_train_word_vectors(nodes, method):
    assert nodes.seen(method, "error") == [None, None] and f"Training {method} on 2 cpu rank(s)" in nodes.logs[0]
    assert topic_purity(nodes.folder / method) > 0.95


def test_ranks_get_even_batches_and_accumulation_exchanges_gradients_once(nodes):
    assert min(nodes.seen("micro-batches", "micro_batches")) >= 20
    assert nodes.seen("micro-batches", "exchanges") == [11, 11]  # ten updates, and the dry run
    assert nodes.seen("no shared memory", "exchanges") == nodes.seen("two machines", "exchanges") == [0, 0]
    assert all(
        abs(first - second) < 30 < first for first, second in zip(*nodes.seen("unbroken", "tokens"), strict=True)
    )


def test_only_the_main_rank_prepares_and_logs(nodes):
    assert "Tokenizing" in nodes.logs[0] and "2 cpu rank(s)" in nodes.logs[0]
    assert not any(word in nodes.logs[1] for word in ("Tokenizing", "prepared data", "tokens/s", "Validation"))


def test_another_rank_warns_only_of_its_own_device(nodes):
    assert "goes on without a part" in nodes.logs[1]
    assert ["Skipped a batch" in log for log in nodes.logs] == [True, False]


def test_a_signal_to_one_rank_stops_both_and_the_run_resumes_exactly(nodes):
    assert nodes.seen("interrupted", "error") == ["KeyboardInterrupt()"] * 2
    assert [len(tokens) for tokens in nodes.seen("resumed", "tokens")] == [5, 5]
    broken, whole = nodes.folder / "interrupted", nodes.folder / "unbroken"
    assert events(broken) == events(whole)
    assert {"random/cpu", "random/rank1/cpu"} <= load_file(whole / "checkpoints/step-10.safetensors").keys()
    assert_close(model_weights(broken), model_weights(whole), rtol=0, atol=0)


def test_one_ranks_non_finite_loss_is_skipped_by_both(nodes):
    assert [len(tokens) for tokens in nodes.seen("poisoned", "tokens")] == [11, 11]
    assert all(weight.isfinite().all() for weight in model_weights(nodes.folder / "poisoned").values())


@pytest.mark.parametrize(("name", "least"), [("fine-tuned", 30), ("routed", 0)])
def test_the_logged_bleu_is_the_translators(nodes, name, least):
    sources, references = zip(*PAIRS[1500:1530], strict=True)
    translator = nmt.Translator.load(nodes.folder / name, devices="cpu", precision="fp32", allow_code=True)
    bleu = corpus_bleu(translator.translate(sources, beam=1), [references]).score
    assert events(nodes.folder / name, "valid")[0]["bleu"] == bleu >= least


@pytest.mark.parametrize(
    ("name", "cause", "checkpoint"),
    [
        ("no data", "has no pair with text", None),
        ("unshared", "a disk that all machines share", None),
        ("full disk", "the disk is full", 2),
        ("failed validation", "does not fit in memory", 10),
    ],
)
def test_one_ranks_failure_is_reported_on_both(nodes, name, cause, checkpoint):
    assert all(cause in error for error in nodes.seen(name, "error"))
    assert not checkpoint or (nodes.folder / name / f"checkpoints/step-{checkpoint}.safetensors").exists()


def test_a_killed_rank_ends_even_a_node_that_is_stuck_and_the_run_resumes(nodes):
    assert all(nodes.statuses) and "rank 1 has died" in nodes.logs[0]
    assert nodes.ended - (nodes.folder / "killed/checkpoints/step-2.safetensors").stat().st_mtime < 30
    assert [event["step"] for event in events(nmt.fit(nodes.runs["killed"]), "log")] == [5, 10]
