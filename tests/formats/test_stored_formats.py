"""What the stored formats mean. A change that fails here needs a migration, because users have such files."""

import base64
import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import PAIRS, events, small_run, token_pairs, uncached_log_probs, write_lines
from safetensors.torch import save_file

import nmt
from nmt.data.prepare import prepare
from nmt.data.sampler import BatchSampler
from nmt.data.tokenizers.training import train_tokenizers
from nmt.formats.model_folder import load_spec, read_tensors
from nmt.models.weights import distinct_weights, load_weights

MODEL = {"encoder_layers": 1, "decoder_layers": 1, "width": 8, "feed_forward": 12, "heads": 2}
LSTM = {"encoder_layers": 2, "decoder_layers": 2, "width": 8, "embedding_width": 6, "cell": "lstm"}
LSTM |= {"input_feeding": True, "tied_output": True, "dropout": 0.2}
UNIVERSAL = {"encoder_steps": 2, "decoder_steps": 2, "width": 8, "feed_forward": 12, "heads": 2}
UNIVERSAL |= {"transition": "dense", "step_signal": "learned", "act": False, "ponder_cost": 0.01}
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.0, "activation_dropout": 0.0}
T5 = {"positions": "relative", "relative_buckets": 8, "relative_reach": 12, "norm": "rms", "norm_epsilon": 1e-6}
T5 |= {"activation": "gelu_tanh", "gated": True, "head_width": 3, "tied_output": False, "fits_fp16": False}
T5 |= {"scale_attention": False, "scale_embedding": False, "scale_output": True}
BART = {"positions": "learned", "max_positions": 9, "post_norm": True, "embedding_norm": True, "bias": True}
BART |= {"activation": "gelu", "shared_embeddings": False, "output_bias": True}


def version_1_weights():
    attention = {"query": (8, 8), "key_value": (16, 8), "output": (8, 8)}
    feed_forward = {"expand": (12, 8), "output": (8, 12)}
    blocks = {
        "encoder.0.self_attention": attention,
        "encoder.0.feed_forward": feed_forward,
        "decoder.0.self_attention": attention,
        "decoder.0.cross_attention": attention,
        "decoder.0.feed_forward": feed_forward,
    }
    shapes = {"target_embedding.weight": (320, 8)}
    shapes |= {f"{block}.{name}.weight": shape for block, parts in blocks.items() for name, shape in parts.items()}
    norms = ["encoder_norm", "decoder_norm", *(f"{block}.norm" for block in blocks)]
    shapes |= {f"{norm}.{name}": (8,) for norm in norms for name in ("weight", "bias")}
    rng = np.random.RandomState(0)  # NumPy keeps this generator's numbers fixed
    return {name: torch.tensor(rng.normal(0, 0.5, shape), dtype=torch.float32) for name, shape in shapes.items()}


@pytest.fixture
def model_folder(tmp_path):
    config = {
        "format_version": 1,
        "architecture": "transformer",
        "model": MODEL | DROPOUT,
        "tokenizer": {"type": "sentencepiece", "source": "tokenizer.model", "target": "tokenizer.model"},
        "max_input_length": 64,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.model").write_bytes(train_tokenizers(PAIRS, 320, joint=True).source.to_bytes())
    save_file(version_1_weights(), tmp_path / "model.safetensors")
    return tmp_path


def describe(pairs):
    text = "".join(f"{source}\n{target}\n" for source, target in pairs)
    return f"{len(pairs)} pairs, checksum {hashlib.sha256(text.encode()).hexdigest()[:16]}"


@pytest.mark.parametrize(
    "changes",
    [{}, {"format_version": 2, "corrects": True, "model": MODEL | {"positions": "sinusoid", "copy": False}}],
)
def test_a_model_folder_computes_what_it_did(model_folder, changes):
    path = model_folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    spec = load_spec(model_folder)
    model = spec.build_with(read_tensors(model_folder, spec)).eval()
    assert spec.corrects == bool(changes)
    assert uncached_log_probs(model, [10, 20, 30], [40, 50])[:, 7].tolist() == pytest.approx(
        [-4.59198, -4.38085, -4.49819], abs=1e-4
    )


@pytest.mark.parametrize(
    ("architecture", "options", "digest", "expected"),
    [
        (
            "transformer",
            MODEL | DROPOUT | {"positions": "distance", "copy": True},
            "49ff1909",
            [-7.4209, -7.22123, -6.99811],
        ),
        ("transformer", MODEL | T5, "ae868949", [-5.78826, -5.71979, -5.67778]),
        ("transformer", MODEL | BART, "961b5cfc", [-3.30473, -3.31792, -3.37076]),
        ("lstm", LSTM, "a8a53a88", [-6.25782, -6.26625, -6.094]),
        (
            "lstm",
            LSTM | {"cell": "gru", "input_feeding": False, "tied_output": False},
            "e89dc3f6",
            [-7.89627, -7.78732, -7.82173],
        ),
        ("universal", UNIVERSAL, "07409661", [-4.74234, -4.67456, -4.42219]),
        (
            "universal",
            UNIVERSAL | {"transition": "convolution", "step_signal": "sinusoid", "act": True},
            "0fd4af3c",
            [-5.53191, -6.49325, -6.28888],
        ),
    ],
)
def test_other_architectures_keep_their_weights_names_and_meaning(
    model_folder, architecture, options, digest, expected
):
    path = model_folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architecture": architecture, "model": options}))
    model, rng = load_spec(model_folder).build().eval(), np.random.RandomState(0)
    shapes = sorted((name, list(weight.shape)) for name, weight in distinct_weights(model).items())
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:8] == digest
    load_weights(model, {name: torch.tensor(rng.normal(0, 0.5, shape)) for name, shape in shapes})
    assert uncached_log_probs(model, [10, 20, 30], [40, 50])[:, 7].tolist() == pytest.approx(expected, abs=1e-4)


def test_imported_tokenizers_keep_their_meaning(model_folder):
    vocabulary = {"size": 320, "pad": 9, "bos": 9, "eos": 0, "banned": [9], "banned_sequences": [[4, 5]], "unknown": 1}
    segmenter = base64.b64encode((model_folder / "tokenizer.model").read_bytes()).decode()
    table = {"segmenter": segmenter, "ids": {"▁": 3, "T": 4, ">>de<<": 5, "{": 6}, "whole": ["{"], "has_tags": True}
    pipeline = {"model": {"type": "WordLevel", "vocab": {"?": 1, "The": 4}, "unk_token": "?"}}
    pipeline |= {"pre_tokenizer": {"type": "WhitespaceSplit"}}
    files = {
        "source": {"kind": "table", "vocabulary": vocabulary, "rules": table},
        "target": {
            "kind": "pipeline",
            "vocabulary": vocabulary | {"lead": [2], "forces_lead": True},
            "rules": pipeline,
        },
    }
    for name, content in files.items():
        (model_folder / name).write_text(json.dumps(content | {"silent": [0, 1, 2, 9]}))
    path, stored = model_folder / "config.json", {"type": "imported", "share_ids": True} | {one: one for one in files}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3, "tokenizer": stored}))
    tokenizers = load_spec(model_folder).tokenizers
    assert tokenizers.joint and tokenizers.source.encode([">>de<<Th{"]) == [[5, 3, 4, 1, 6]]
    assert tokenizers.target.encode(["The dog"]) == [[2, 4, 1]] and tokenizers.target.decode([[2, 4, 1]]) == ["The"]
    assert tokenizers.target.vocabulary == nmt.Vocabulary(320, 9, 9, 0, (9,), ((4, 5),), (2,), True, 1)


def test_yellowfins_state_keeps_its_names():
    optimizer = nmt.YellowFin([weight := torch.nn.Parameter(torch.ones(1))])
    weight.grad = torch.ones(1)
    optimizer.step()
    state = optimizer.state[weight]
    assert set(state) == {"velocity", "mean", "tuner"}
    assert set(state["tuner"]) == {"steps", "rate", "momentum", "highest_curvature", "recent", "averages"}
    assert set(state["tuner"]["averages"]) == {"highest", "lowest", "square", "norm", "distance"}


def test_a_checkpoint_resumes(model_folder, corpus):
    tensors = {"random/cpu": torch.get_rng_state()}
    for name, weight in version_1_weights().items():
        moments = {
            "step": torch.tensor(7.0),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.ones_like(weight),
        }
        tensors |= {f"updater/weights/{name}": weight} | {
            f"updater/optimizer/{name}/{k}": v for k, v in moments.items()
        }
    settings = {"model": "transformer", "optim": "adam", "init": None, "seed": 1, "data.tokenizer": None}
    settings |= {"data.vocab_size": 500, "data.joint_vocab": True, "data.max_length": 256, "data.batch_tokens": 300}
    settings |= {"train.valid_beam": 1, "train.valid_tokenize": "13a"} | {f"model.{k}": v for k, v in MODEL.items()}
    texts = {"data.train": describe(PAIRS[:1500]), "data.valid": describe(PAIRS[1500:1530])}
    totals = {"loss": 0.0, "source_tokens": 0, "target_tokens": 0, "padded_tokens": 0, "seconds": 0.0}
    state = {
        "updater": {"weights": {}, "optimizer": {name: {} for name in version_1_weights()}, "scaler": {}},
        "batches": {"epoch": 2, "pool": 0, "batch": 7},
        "random": {},
        "clock": {"step": 7, "epochs": 2.1, "seconds": 3.0},
        "standings": {"history": [{"step": 5, "epochs": 1.0, "loss": 1.0, "bleu": 50.0, "is_best": True}]},
        "report": {"totals": totals, "size": 0},
    }
    header = {"format_version": 1, "identity": {"settings": settings, "texts": texts, "lr": 0.001}, "state": state}
    (model_folder / "checkpoints").mkdir()
    save_file(tensors, model_folder / "checkpoints/step-7.safetensors", {"nmt": json.dumps(header)})
    nmt.fit(replace(small_run(corpus, model_folder, max_steps=8), model=nmt.TransformerConfig(**MODEL)))
    step, validation = events(model_folder)
    assert step["step"] == 8 and 2 < step["epoch"] < 2.1 and not validation["best"]


def test_a_stored_data_position_gives_the_same_batch():
    pairs = token_pairs([[4] * (row % 7 + 1) for row in range(50)], [[4] * (row % 5 + 1) for row in range(50)])
    stream = BatchSampler(pairs, 32, seed=1)
    stream.load_state_dict({"epoch": 2, "pool": 0, "batch": 3})
    assert next(stream).tolist() == [45, 31, 17, 3, 38, 23]


def test_prepared_data_has_its_documented_layout(tmp_path):
    corpus = nmt.CorpusConfig(path=write_lines(tmp_path / "pairs", ["\t".join(pair) for pair in PAIRS[:50]]))
    data = prepare(nmt.DataConfig(train=corpus, valid=corpus), tmp_path)
    tokens, offsets = np.fromfile(tmp_path / "target.tokens", "<u2"), np.fromfile(tmp_path / "target.offsets", "<i8")
    assert tokens[offsets[9] : offsets[10]].tolist() == [*data.tokenizers.target.encode([PAIRS[9][1]])[0], 3]
    assert json.loads((tmp_path / "manifest.json").read_text())["texts"]["data.train"] == describe(PAIRS[:50])


def test_prepared_data_of_version_1_is_used_as_it_is(tmp_path, caplog):
    corpus = nmt.CorpusConfig(path=write_lines(tmp_path / "pairs", ["\t".join(pair) for pair in PAIRS[:50]]))
    config, path = nmt.DataConfig(train=corpus, valid=corpus), tmp_path / "manifest.json"
    prepare(config, tmp_path)
    kept = ("longest_source", "max_length", "tokenizer", "tokenizer_digest", "trained_with", "texts")
    status = (tmp_path / "pairs").stat()
    stamp = [None, [corpus.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]]
    manifest = {key: json.loads(path.read_text())[key] for key in kept}
    path.write_text(json.dumps(manifest | {"format_version": 1, "stamps": ["utf-8", *stamp, *stamp]}))
    data = prepare(config, tmp_path)
    assert "Using the prepared data" in caplog.text and data.sizes == {"data.train": 50} and data.valid == PAIRS[:50]
