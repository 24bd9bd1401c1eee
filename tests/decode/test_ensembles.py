import json
from pathlib import Path

import engines
import pytest
import torch
from helpers import LSTM, MODELS, PAIRS, UNSEEN, assert_alike, build, random_ids, uncached_log_probs, write_lines
from pretrained import checkpoint, pytestmark  # noqa: F401

import nmt
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.data.tokenizers.training import train_tokenizers
from nmt.decode.ensemble import Ensemble
from nmt.formats.model_folder import ModelSpec, load_spec, read_tensors, save_spec
from nmt.io.tensors import write_tensors
from nmt.models.weights import distinct_weights

SOURCES = [source for source, _ in UNSEEN[:8]]


def mean_log_probs(members, sources, tokens):
    """[len(tokens) + 1, vocabulary]"""
    rows = [uncached_log_probs(model, source, tokens) for model, source in zip(members, sources, strict=True)]
    return torch.stack(rows).double().exp().mean(0).log()


def mean_log_prob(members, sources, tokens):
    return mean_log_probs(members, sources, tokens).gather(1, torch.tensor([*tokens, 3])[:, None]).sum().item()


def search(members, sources, **options):
    return engines.search(Ensemble(members), sources, **options)


def untrained(folder, tokenizers):
    spec = ModelSpec(LSTM, tokenizers, 64)
    folder.mkdir()
    write_tensors(folder / "model.safetensors", distinct_weights(spec.build()))
    save_spec(folder, spec)
    return folder


@pytest.mark.parametrize(
    "options", [{"beam": 1}, {"nbest": 4}, {"sample": True}, {"glossary": {"the": "Zorro"}}], ids=str
)
def test_a_model_with_itself_is_that_model(trained, translator, options):
    twice = nmt.Translator.load([trained, str(trained)], devices="cpu", precision="fp32")
    assert_alike(twice.search(SOURCES, **options), translator.search(SOURCES, **options))


def test_mixed_architectures_score_by_their_mean_probability():
    members = [build(MODELS[name]) for name in ("transformer-distance-copy", "lstm", "universal-act", "example")]
    sources = random_ids([1, 5, 3])
    for source, results in zip(sources, search(members, sources, beam=3, nbest=3), strict=True):
        assert len(results) == 3
        for one in results:
            assert one.log_prob == pytest.approx(mean_log_prob(members, [source] * 4, one.tokens), abs=1e-3)


@pytest.mark.parametrize("options", [{"beam": 1}, {"draft": "source"}], ids=str)
def test_greedy_search_takes_the_token_of_the_largest_mean(options):
    members, sources = (
        [build(MODELS[name]) for name in ("transformer-distance-copy", "universal")],
        random_ids([2, 6, 4]),
    )
    for source, (results,) in zip(sources, search(members, sources, **options), strict=True):
        best = mean_log_probs(members, [source] * 2, results.tokens)[:-1, 4:].argmax(1) + 4
        assert results.tokens == best.tolist()


def test_members_may_tokenize_the_source_differently(trained, tmp_path):
    target = load_spec(trained).tokenizers.target
    other = untrained(tmp_path / "other", Tokenizers(train_tokenizers(PAIRS[:50], 320, False).source, target))
    specs = [load_spec(folder) for folder in (trained, other)]
    members = [s.build_with(read_tensors(folder, s)).eval() for folder, s in zip((trained, other), specs, strict=True)]
    both = nmt.Translator.load([trained, other], devices="cpu", precision="fp32")
    for line, (results,) in zip(SOURCES, both.search(SOURCES, length_penalty=0, glossary={"a": "b"}), strict=True):
        sources = [spec.tokenizers.source.encode([line])[0] for spec in specs]
        assert sources[0] != sources[1]
        assert results.score == pytest.approx(mean_log_prob(members, sources, results.tokens), abs=1e-3)


@pytest.mark.slow
def test_the_command_takes_a_list_and_workers_load_every_member(run, trained, tmp_path):
    other = untrained(tmp_path / "other", load_spec(trained).tokenizers)
    write_lines(Path("in"), SOURCES)
    printed = run(
        "translate", f"model=[{trained},{other}]", "input=in", "format=jsonl", "devices=[cpu,cpu]", "precision=fp32"
    )
    scores = [json.loads(line)["hypotheses"][0]["score"] for line in printed.splitlines()]
    expected = nmt.Translator.load([trained, other], devices="cpu", precision="fp32").search(SOURCES)
    assert scores == pytest.approx([best.score for best, *_ in expected], abs=1e-4)
    assert max(scores) < -0.6  # the untrained member has about half the probability


def test_pretrained_members_work_in_int8():
    folder = checkpoint("bart")
    one, two = (nmt.Translator.load(model, devices="cpu", precision="int8") for model in (folder, [folder, folder]))
    assert_alike(one.search(SOURCES, max_output_length=6), two.search(SOURCES, max_output_length=6))


def test_another_target_vocabulary_is_rejected(trained, tmp_path):
    other = untrained(tmp_path / "other", train_tokenizers(PAIRS[:50], 320, True))
    with pytest.raises(nmt.UserError, match=r"one target vocabulary, and .*other has another"):
        nmt.Translator.load([trained, other])


@pytest.mark.parametrize("model", [[], [None], 3, ""], ids=repr)
def test_an_invalid_model_argument_is_rejected(model):
    with pytest.raises(nmt.UserError, match="model must be a folder"):
        nmt.Translator.load(model)
