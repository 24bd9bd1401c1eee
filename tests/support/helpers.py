import json
import math
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from memory_model import MemoryModel
from safetensors.torch import load_file

import nmt
from nmt.data.batch import TokenPairs
from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.models.build import build_model
from nmt.models.contract import Model
from nmt.train.updater import Updater
from tools.demo_data import distinct_pairs

CPU = torch.device("cpu")
PAIRS = distinct_pairs(1600)
UNSEEN = PAIRS[1530:]
SMALL_MODEL = {"encoder_layers": 1, "decoder_layers": 1, "width": 16, "feed_forward": 32, "heads": 2}
LSTM = nmt.LSTMConfig(width=16, embedding_width=12)
UNIVERSAL = nmt.UniversalConfig(encoder_steps=2, decoder_steps=3, width=16, feed_forward=32, heads=2)
# Every architecture, and every option that changes what it computes.
MODELS = {
    "transformer": nmt.TransformerConfig(**SMALL_MODEL | {"encoder_layers": 2, "decoder_layers": 2}),
    "transformer-distance-copy": nmt.TransformerConfig(**SMALL_MODEL, positions="distance", copy=True),
    "transformer-rotary-gated": nmt.TransformerConfig(
        **SMALL_MODEL, positions="rotary", gated=True, activation="swish"
    ),
    "lstm": LSTM,
    "lstm-no-feeding": replace(LSTM, input_feeding=False, tied_output=False),
    "gru": replace(LSTM, cell="gru", encoder_layers=1, decoder_layers=3, tied_output=False),
    "gru-no-feeding": replace(LSTM, cell="gru", input_feeding=False, decoder_layers=1),
    "universal": UNIVERSAL,
    "universal-convolution": replace(UNIVERSAL, transition="convolution", step_signal="sinusoid"),
    "universal-act": replace(UNIVERSAL, act=True),
    "universal-act-convolution": replace(UNIVERSAL, act=True, transition="convolution"),
    "example": nmt.CustomConfig(MemoryModel, width=16, slots=3),
}


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return str(path)


def small_run(corpus, out, **loop):
    return nmt.TrainConfig(
        out=str(out),
        devices="cpu",
        precision="fp32",
        optim="adam",
        model=nmt.TransformerConfig(**SMALL_MODEL, attention_dropout=0.1, activation_dropout=0.1),
        data=nmt.DataConfig(
            train=nmt.CorpusConfig(src=str(corpus / "train.en"), tgt=str(corpus / "train.de")),
            valid=nmt.CorpusConfig(src=str(corpus / "valid.en"), tgt=str(corpus / "valid.de")),
            vocab_size=500,
        ),
        train=nmt.LoopConfig(**loop),
    )


def small_run_keys(corpus, out):
    """The command line for `small_run`, without a budget."""
    sides = {"src": "en", "tgt": "de"}
    files = [f"data.{part}.{key}={corpus / part}.{end}" for part in ("train", "valid") for key, end in sides.items()]
    model = [f"model.{key}={value}" for key, value in SMALL_MODEL.items()]
    return [*files, *model, "data.vocab_size=500", "optim=adam", "devices=cpu", "precision=fp32", f"out={out}"]


def events(folder, kind=None):
    """The run's events, without what depends on the clock."""
    records = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    chosen = [one for one in records if kind in (None, one["event"])]
    return [{k: v for k, v in one.items() if "second" not in k and k != "peak_share"} for one in chosen]


def without_checksums(path):
    """Make a config.json or a manifest one that may be edited."""
    path.write_text(
        json.dumps({key: one for key, one in json.loads(path.read_bytes()).items() if "checksum" not in key})
    )
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def executable(name):
    return str(Path(sys.executable).with_name(name))


def command(name, *arguments, **options):
    """Run an installed command in a process of its own."""
    return subprocess.run([executable(name), *arguments], capture_output=True, encoding="utf-8", timeout=120, **options)


def vocabulary(size):
    return Vocabulary(size, pad=0, bos=2, eos=3, suppressed_tokens=(0, 1, 2))


def random_model(size=20, joint=True, **changes):
    config = nmt.TransformerConfig(**SMALL_MODEL | {"encoder_layers": 2, "decoder_layers": 2} | changes)
    return build(config, size, joint)


def build(config, size=20, joint=True):
    model = build_model(config, vocabulary(size), vocabulary(size), joint).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Else a random model with tied embeddings just repeats its input.
            weight.mul_(4 if name.endswith("output.weight") else 1).add_(torch.randn_like(weight) * 0.05)
    return model


def token_pairs(sources, targets, size=20):
    return TokenPairs(Sentences.from_ids(sources, vocabulary(size)), Sentences.from_ids(targets, vocabulary(size)))


def random_ids(lengths, size=20):
    return [torch.randint(4, size, (length,)).tolist() for length in lengths]


@torch.no_grad()
def uncached_log_probs(model, source, prefix):
    """[len(prefix) + 1, vocabulary], for one sentence with no padding, batch or cache."""
    source, target = torch.tensor([[*source, 3]]), torch.tensor([[2, *prefix]])
    memory = model.encode(source, torch.ones_like(source, dtype=torch.bool))
    hidden = model.decode(target, torch.ones_like(target, dtype=torch.bool), memory).hidden
    return model.head.log_probs(hidden, memory)[0]


def forced_log_prob(model, source, tokens):
    return uncached_log_probs(model, source, tokens).gather(1, torch.tensor([*tokens, 3])[:, None]).sum().item()


def assert_alike(found, expected):
    """Each line's hypotheses. Where heads are too narrow for the attention kernel, torch's rounds by the batch."""
    for ours, theirs in zip(found, expected, strict=True):
        assert [(one.text, one.tokens) for one in ours] == [(one.text, one.tokens) for one in theirs]
        assert [one.score for one in ours] == pytest.approx([one.score for one in theirs], abs=1e-5)


def interrupted_fit(config, after_updates):
    """Train until a Ctrl-C that comes in the middle of an update."""
    update, calls = Updater.update, iter(range(1, 10**6))

    def update_and_interrupt(self, *arguments):
        if next(calls) == after_updates:
            signal.raise_signal(signal.SIGINT)
        return update(self, *arguments)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Updater, "update", update_and_interrupt)
        nmt.fit(config)
    signal.signal(signal.SIGINT, handler)


def model_weights(folder):
    return load_file(folder / "model.safetensors")


def poison_losses(monkeypatch, is_poisoned):
    """Make the losses of some training passes NaN, counting from the first update's."""
    update, forward, calls = Updater.update, Model.forward, iter(range(1, 10**6))

    def poisoned_update(self, *arguments):
        factor = math.nan if is_poisoned(next(calls)) else 1

        def poisoned_forward(*inputs):
            loss = forward(*inputs)
            return loss._replace(total=loss.total * factor)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Model, "forward", poisoned_forward)
            return update(self, *arguments)

    monkeypatch.setattr(Updater, "update", poisoned_update)
