"""Joining the subwords of subword-nmt and SentencePiece before scoring."""

import io
import random
from pathlib import Path

import pytest
import sentencepiece
from helpers import UNSEEN, write_lines
from sacrebleu.metrics import BLEU

import nmt
from nmt.io.m2 import annotate, format_m2
from nmt.metrics.config import METRICS
from nmt.text.subwords import find_segmentation, join_subwords

SRC, REF = map(list, zip(*UNSEEN[:12], strict=True))
HYP = [line.rpartition(" ")[0] for line in REF]
ORDINARY = [
    "@@ -1,3 +1,4 @@ def main():",
    "@@@ -1,2 -1,2 +1,3 @@@ merged",
    "Ask @@anna or @anna, at a@@b.",
    "SELECT @@version , @@ROWCOUNT",
    "Type @@ to repeat the macro",
    "Stars: @@@ out of five",
    "▁▂▃▅▇ is the trend",
    "▁ ▂ ▃",
    "Fill in the ▁ blank, or the ▁▁▁ one.",
    "▁▁▁ is the capital.",
]


def split(lines, seed=0):
    """Split words at random, with subword-nmt's marker."""
    rng = random.Random(seed)

    def pieces(word):
        return "".join(letter + "@@ " * (rng.random() < 0.3) for letter in word[:-1]) + word[-1]

    return [" ".join(map(pieces, line.split())) for line in lines]


def test_joining_undoes_any_split():
    lines = [*REF, "write to a@b.de or @anna", "我们 喜欢 猫"] * 20
    assert list(map(join_subwords, split(lines))) == lines
    assert join_subwords("a trunc@@ at@@") == "a truncat"


def test_joining_equals_sentencepieces_decoding():
    options = {"vocab_size": 320, "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(REF), model_writer=(model := io.BytesIO()), **options
    )
    tokenizer, lines = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), [*REF, "猫 und 🐈!", ""]
    pieces = [" ".join(tokenizer.encode(line, out_type=str)) for line in lines]
    assert list(map(join_subwords, pieces)) == lines
    scores = nmt.score(pieces, lines)
    assert scores["bleu"] == 100 and "|join:spm|" in scores.signatures["bleu"]
    assert "|join:bpe+spm|" in nmt.score(pieces, split(lines)).signatures["bleu"]


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_text_is_left_alone(line):
    assert join_subwords(line) == line and find_segmentation([line]) is None
    assert nmt.score([line, *HYP], [line, *REF])["bleu"] == BLEU().corpus_score([line, *HYP], [[line, *REF]]).score


def test_a_rare_marker_is_text_unless_the_user_says_otherwise(caplog):
    hypotheses, references = ["so tired@@ of it all", *HYP * 10], ["so tiredof it all", *REF * 10]
    assert nmt.score(hypotheses, references)["bleu"] == BLEU().corpus_score(hypotheses, [references]).score
    assert "join_subwords=true" in caplog.text
    assert nmt.score(hypotheses, references, join_subwords=True) == nmt.score([references[0], *HYP * 10], references)
    assert find_segmentation(["so tired@@", "好累@@"]) is None


@pytest.mark.parametrize("metric", METRICS)
def test_each_metric_scores_the_joined_text_and_says_so(caplog, metric):
    plain = nmt.score(HYP, REF, sources=SRC, metric=metric)
    assert "join" not in str(plain) and "Joined" not in caplog.text
    for references, sources in ((REF, SRC), (split(REF, 1), split(SRC))):
        joined = nmt.score(split(HYP), references, sources=sources, metric=metric)
        assert joined == plain and str(joined).replace("|join:bpe", "") == str(plain) != str(joined)
    assert "Joined the @@ subwords of <hypotheses>" in caplog.text


@pytest.mark.parametrize(
    "arguments", [["hyp=hyp"], ["hyp=[hyp,ref]"], ["groups.a.hyp=hyp"], ["hyp=hyp", "sentence_level=true"]]
)
def test_every_kind_of_report_has_the_note_and_the_signature(run, caplog, arguments):
    write_lines(Path("hyp"), split(HYP))
    write_lines(Path("ref"), REF)
    assert "|join:bpe|" in run("score", "ref=ref", *arguments) + caplog.text
    assert "Joined the @@ subwords of hyp" in caplog.text


def test_joining_can_be_turned_off():
    scores = nmt.score(split(HYP), split(REF), join_subwords=False)
    assert scores["bleu"] == BLEU().corpus_score(split(HYP), [split(REF)]).score and "join" not in str(scores)


def test_an_m2_file_decides_whether_its_hypotheses_are_joined(tmp_path):
    for sources, references in ((SRC, REF), (split(SRC), split(REF))):
        write_lines(gold := tmp_path / "gold", map(format_m2, map(annotate, sources, zip(references))))
        assert nmt.score(split(REF), gold) == {"m2": 100}
    with pytest.raises(nmt.UserError, match="cannot be joined"):
        nmt.score(split(REF), gold, join_subwords=True)
