"""Marian, T5 and BART give the tokens, logits and translations that they give in transformers."""

import json
import pickle

import pytest
import torch
import transformers
from helpers import CPU, UNSEEN
from pretrained import MAKERS, POSITIONS, checkpoint, copy_of, edit_json, pytestmark, t5_small  # noqa: F401
from safetensors.torch import load_file, save_file

import nmt
from nmt.decode.search.logits_processors import StepContext, SuppressSequences
from nmt.formats.model_folder import load_spec
from tools.bench.quality.pretrained import load_theirs, logit_difference

LINES = [source for source, _ in UNSEEN[:8]]
UNUSUAL_LINES = [
    "",
    " ",
    "  two  spaces ",
    "a\ttab",
    "ﬁve ½ 【x】",
    "😀😀 李 naïve",
    "a <extra_id_3> b",
    "▁mark",
    "e\u0301\xa0x",
]
UNUSUAL_LINES += [">>de<< a dog", ">>zz<<a dog", "a >>de<< dog", "a <mask> dog"]
TOKENIZER_LAYOUTS = [
    ("t5", ["spiece.model"]),
    ("t5", ["tokenizer.json"]),
    ("t5", ["tokenizer*.json"]),
    ("bart", ["vocab.json", "merges.txt"]),
    ("bart", ["tokenizer*.json"]),
    ("marian", []),
    ("marian-separate", []),
]
LIMIT = 12


def assert_same_tokens(folder, lines, theirs=None):
    ours, theirs = load_spec(folder).tokenizers, theirs or transformers.AutoTokenizer.from_pretrained(folder)
    for side, expected in ((ours.source, theirs(lines)), (ours.target, theirs(text_target=lines))):
        assert [[*ids, side.vocabulary.eos] for ids in side.encode(lines)] == expected.input_ids
    ids = expected.input_ids
    assert ours.target.decode(ids) == [text.strip() for text in theirs.batch_decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize(("name", "without"), TOKENIZER_LAYOUTS)
def test_tokens_match(name, without, tmp_path):
    folder = copy_of(name, tmp_path, without)
    assert_same_tokens(folder, [*LINES, *UNUSUAL_LINES])
    assert_same_tokens(folder, [text for pair in UNSEEN for text in pair])  # enough for threads


@pytest.mark.parametrize(("name", "without"), TOKENIZER_LAYOUTS)
def test_special_tokens_in_the_text_stay_text_and_tokenizers_pickle(name, without, tmp_path):
    tokenizers = load_spec(copy_of(name, tmp_path, without)).tokenizers
    copied, lines = pickle.loads(pickle.dumps(tokenizers)), ["a </s> dog <s>", "</s>", "a<pad>dog"]
    assert copied.digest() == tokenizers.digest() and copied.joint == tokenizers.joint
    vocabulary, sentences = copied.source.vocabulary, copied.source.encode(lines)
    assert sentences == tokenizers.source.encode(lines) and copied.source.decode(sentences) == lines
    assert all(
        {vocabulary.eos, vocabulary.pad, *vocabulary.forced_bos}.isdisjoint(ids[len(vocabulary.forced_bos) :])
        for ids in sentences
    )


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_tokens_that_a_user_added_are_kept(name, tmp_path):
    model, theirs = load_theirs(folder := copy_of(name, tmp_path))
    theirs.add_tokens(["{", "[fix]"])
    model.resize_token_embeddings(len(theirs), mean_resizing=False)
    model.save_pretrained(folder)
    theirs.save_pretrained(folder)
    lines, ours = ["[fix] a dog { x", "a{dog"], load_spec(folder).tokenizers
    assert [ids[:-1] for ids in theirs(lines).input_ids] == ours.source.encode(lines)
    assert all("{" in text for text in ours.target.decode(ours.source.encode(lines)))


@pytest.mark.parametrize("name", MAKERS)
def test_logits_match(name):
    long = " ".join(LINES) if name in ("t5", "flan") else "a"  # beyond the last bucket of distances
    pairs = [(source[:40], target[:40]) for source, target in UNSEEN[:4]]
    assert logit_difference(checkpoint(name), [*pairs, (long, long)]) < 1e-4


def generate(folder, lines, beam):
    """Each line's hypotheses from transformers, under our limits: one token at least, and an EOS at its true cost."""
    model, tokenizer = load_theirs(folder)
    eos, forced_bos = model.config.eos_token_id, [0] * (model.config.model_type == "bart")
    unused_ids = list(range(len(tokenizer), model.config.vocab_size)) if model.config.model_type == "t5" else []

    def limit(ids, scores):
        scores[:, [model.config.pad_token_id, *unused_ids]] = -torch.inf
        scores[[row[1:] in ([], forced_bos) for row in ids.tolist()], eos] = -torch.inf
        if ids.size(1) > LIMIT + len(forced_bos):
            scores[:, torch.arange(scores.size(1)) != eos] = -torch.inf
        return scores

    options = {"length_penalty": 1, "early_stopping": True, "num_return_sequences": beam} if beam > 1 else {}
    options |= {"num_beams": beam, "max_new_tokens": LIMIT + 2, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(**tokenizer(lines, padding=True, return_tensors="pt"), logits_processor=[limit], **options)
    return [tuple(ids[: ids.index(eos)]) for ids in output.sequences[:, 1:].tolist()], output.get("sequences_scores")


def search(folder, lines, beam, **options):
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        results = translator.search(lines, beam=beam, nbest=beam, **{"max_output_length": LIMIT} | options)
        return [one for hypotheses in results for one in hypotheses]


def assert_same_search(folder, beam):
    """transformers stops once `beam` hypotheses have ended. We wait for the best beam, which adds longer ones."""
    hypotheses, (tokens, scores) = search(folder, LINES, beam, raw=True), generate(folder, LINES, beam)
    for start in range(0, len(tokens), beam):
        ours, theirs = hypotheses[start : start + beam], tokens[start : start + beam]
        early = [one for one in ours if beam == 1 or len(one.tokens) <= max(map(len, theirs))]
        assert [one.tokens for one in early] == theirs[: len(early)]
        if beam > 1:
            expected = scores[start : start + beam].tolist()
            assert [one.score for one in early] == pytest.approx(expected[: len(early)], abs=1e-4)
            assert all(one.score > score - 1e-4 for one, score in zip(ours, expected, strict=True))
    assert sum(one.tokens == ids for one, ids in zip(hypotheses, tokens, strict=True)) >= len(tokens) / 2
    return [one.tokens for one in hypotheses]


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("name", ["t5", "flan", "bart", "bart-untied", "marian", "marian-separate"])
def test_search_matches(name, beam):
    tokens = assert_same_search(checkpoint(name), beam)
    assert len(set(tokens)) > 1, "the model ignores its source"


@pytest.mark.parametrize("beam", [1, 3])
def test_suppressed_tokens_and_sequences_are_applied(beam, tmp_path):
    folder = copy_of("marian", tmp_path)
    free = sorted({one.tokens for one in search(folder, LINES, beam, raw=True)}, key=len)[-3:]
    bad_words, suppressed = [list(free[0][:2]), list(free[1][1:4]), [free[1][-1]]], [free[2][-2]]
    edit_json(folder / "generation_config.json", bad_words_ids=bad_words, suppress_tokens=suppressed)
    assert not set(free) & set(assert_same_search(folder, beam))


def test_older_checkpoints_have_generation_options_in_config_json(tmp_path):
    folder = copy_of("bart", tmp_path, ["generation_config.json"])
    edit_json(folder / "config.json", force_bos_token_to_be_generated=True, bad_words_ids=[[9], [7, 8], [2]])
    vocabulary = load_spec(folder).tokenizers.target.vocabulary
    assert (
        vocabulary.forced_bos,
        vocabulary.search_forces_bos,
        vocabulary.suppressed_tokens,
        vocabulary.suppressed_sequences,
    ) == (
        (0,),
        True,
        (1, 9),
        ((7, 8),),
    )


def test_generation_options_for_summaries_are_ignored(tmp_path):
    folder = copy_of("bart", tmp_path)
    options = {"min_length": 56, "max_length": 5, "no_repeat_ngram_size": 1, "length_penalty": 2.0, "num_beams": 2}
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, **options)
    assert search(folder, LINES, 4) == search(checkpoint("bart"), LINES, 4)


@pytest.mark.parametrize("options", [{"beam": 2}, {"beam": 1, "draft": "source"}, {"beam": 1, "max_input_length": 999}])
@pytest.mark.usefixtures("always_drafts")
def test_inputs_and_outputs_stay_within_learned_positions(options, tmp_path):
    weights = load_file(path := copy_of("bart", tmp_path) / "model.safetensors")
    weights["final_logits_bias"][0, 2] = -100  # it never wants to end
    save_file(weights, path)
    short, *_, long = search(path.parent, ["a dog", "x" * (POSITIONS + 10)], max_output_length=999, **options)
    assert len(short.tokens) == POSITIONS - 1 < len(long.tokens)
    with pytest.raises(nmt.UserError, match=f"source_prefix fills all {POSITIONS} positions"):
        search(path.parent, ["a dog"], source_prefix="x" * POSITIONS, **options)


def test_suppressed_sequences_follow_each_positions_own_length():
    """As in speculative decoding, where the draft's positions take the place of beams."""
    tokens, log_probs = torch.tensor([0, 4, 4, 9]).expand(1, 4, 4), -torch.ones(1, 4, 6)
    progress = StepContext(torch.tensor([0]), tokens, torch.arange(4)[None], torch.ones(1, 4, dtype=torch.bool), 1)
    SuppressSequences([(4, 5), (4, 4, 3), (0, 4, 5)], CPU)(log_probs, progress)
    assert [row.isinf().nonzero()[:, 0].tolist() for row in log_probs[0]] == [[], [], [5], [3, 5]]


@pytest.mark.slow
def test_workers_in_processes_give_the_same():
    with nmt.Translator.load(checkpoint("bart"), devices=["cpu", "cpu"], precision="fp32") as translator:
        texts = translator.translate(LINES, beam=1, max_output_length=LIMIT, batch_size=2)
    assert texts == [one.text for one in search(checkpoint("bart"), LINES, 1)]


def test_each_segment_of_a_long_line_gets_its_language_tag():
    whole, *parts = [">>de<< A dog runs. A cat sleeps.", ">>de<< A dog runs.", ">>de<< A cat sleeps."]
    longest = max(map(len, load_spec(checkpoint("marian")).tokenizers.source.encode(parts)))
    whole, first, second = search(checkpoint("marian"), [whole, *parts], 1, max_input_length=longest)
    assert whole.tokens == (*first.tokens, 0, *second.tokens)  # with EOS between them


@pytest.mark.slow
def test_the_real_t5_small():
    assert_same_tokens(folder := t5_small(), [*LINES, *UNUSUAL_LINES])
    assert logit_difference(folder, UNSEEN[:2]) < 1e-3
    prefix = json.loads((folder / "config.json").read_bytes())["task_specific_params"]["translation_en_to_de"]["prefix"]
    assert search(folder, ["A dog runs."], 4, source_prefix=prefix)[0].text == "Ein Hund läuft."


@pytest.mark.slow
def test_the_real_t5_smalls_beam_search_does_no_worse_than_greedy_search():
    """Four hypotheses end here while the best one goes on."""
    options = {"source_prefix": "translate English to German: ", "max_output_length": 40}
    greedy, best = (search(t5_small(), ["Give it up, Tom."], beam, **options)[0] for beam in (1, 4))
    assert best.score > greedy.score - 1e-4


def test_marian_reads_typographic_punctuation_as_the_plain_marks_that_it_was_trained_on(tmp_path):
    """Its tokenizer gives <unk> for them, as transformers' does, which sets up Moses's rules but never applies them."""
    ids = json.loads((path := copy_of("marian", tmp_path) / "vocab.json").read_bytes())
    ids["'"], ids['"'] = ids.pop("ä"), ids.pop("ü")
    path.write_text(json.dumps(ids))
    typed, plain = ["I don’t know", "a “dog” – a „dog“…"], ["I don't know", 'a "dog" - a "dog"...']
    assert_same_tokens(path.parent, typed + plain)
    source = load_spec(path.parent).tokenizers.source
    assert [source.vocabulary.unk in ids for ids in source.encode(typed)] == [True, True]
    found, expected = (search(path.parent, lines, 1) for lines in (typed, plain))
    assert [(one.tokens, one.score) for one in found] == [(one.tokens, one.score) for one in expected]
