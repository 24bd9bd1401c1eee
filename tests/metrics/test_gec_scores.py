import json
import math
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from helpers import command, executable, write_lines
from reference_maxmatch import possible_counts

import nmt
from nmt.io.m2 import AnnotatedSentence, GoldEdit, annotate, format_m2, read_m2
from nmt.metrics.base import References, build_metric
from nmt.metrics.config import ScoreConfig
from nmt.metrics.gleu import gleu
from nmt.metrics.maxmatch import match_edits, max_match
from nmt.metrics.score_files import score_files

SOURCE = "She walk to the home yesterday ."
GOLD = AnnotatedSentence(SOURCE, ((GoldEdit(1, 2, ("walked", "went")), GoldEdit(2, 4, ("",))),))


def mutated(tokens, rng):
    tokens = list(tokens)
    for _ in range(rng.randrange(4)):
        start = rng.randrange(len(tokens) + 1)
        tokens[start : start + rng.randrange(3)] = rng.choices("abcde", k=rng.randrange(3))
    return tokens


def random_gold(source, rng):
    """Unlike a diff's, these edits may overlap, change nothing, share a position or have alternatives."""
    starts = sorted(rng.randrange(len(source) + 1) for _ in range(rng.randrange(4)))
    texts = ["", "a", "b", "e", "a b", "e e"]
    return [GoldEdit(at, min(at + rng.randrange(3), len(source)), tuple(rng.sample(texts, 2))) for at in starts]


def test_max_match_agrees_with_brute_force():
    rng, correct = random.Random(0), 0
    for _ in range(400):
        source = rng.choices("abcd", k=rng.randrange(8))
        reference = mutated(source, rng)
        hypothesis = mutated(rng.choice([source, reference]), rng)
        annotators = [annotate(" ".join(source), [" ".join(reference)]).annotators[0], random_gold(source, rng)]
        for matching in match_edits(source, hypothesis, annotators):
            counts, gold = matching.counts, matching.gold
            assert counts[:2] in possible_counts(source, hypothesis, gold), (source, hypothesis, gold)
            correct += counts.correct
    assert correct > 200


@pytest.mark.parametrize(
    ("hypothesis", "counts", "scores"),
    [
        ("She walked to the home yesterday !", (1, 2, 2), (50, 50, 50)),
        ("She went home yesterday .", (2, 2, 2), (100, 100, 100)),
        ("She walk home yesterday .", (1, 1, 2), (100, 50, 250 / 3)),
        (SOURCE, (0, 0, 2), (100, 0, 0)),
    ],
)
def test_max_match_by_hand(hypothesis, counts, scores):
    result = max_match([hypothesis], [GOLD])
    assert result == counts
    assert (result.precision, result.recall, result.score) == pytest.approx(scores)


def test_the_annotator_is_chosen_by_the_running_totals():
    # Alone, the sentence does best with 1 of 10 gold edits. After good sentences, it does best with no gold edit.
    hard = annotate("a . " * 10, ["b . " * 10, "a . " * 10])
    hypothesis = "b . " + "a . " * 9
    assert max_match([hypothesis], [hard]) == (1, 1, 10)
    assert max_match(["b"] * 20 + [hypothesis], [annotate("a", ["b"])] * 20 + [hard]) == (20, 21, 20)


def test_a_looping_hypothesis_is_one_wrong_edit_and_a_huge_one_is_rejected():
    assert max_match(["She walked " + "to the home " * 300 + "yesterday ."], [GOLD]).proposed <= 3
    with pytest.raises(nmt.UserError, match="sentence 1 has 4000 tokens"):
        build_metric("m2", References([["a " * 4000]], ["a " * 4000])).corpus_score(["b " * 4000])


def reference_gleu(hypotheses, sources, references):
    def ngrams(text, n):
        return Counter(zip(*(text.split()[shift:] for shift in range(n)), strict=False))

    scores = []
    for draw in range(500):
        rng = random.Random(101 * draw)
        drawn = [lines[int(rng.random() * len(lines))] for lines in references]
        log_score = min(0, 1 - len(" ".join(drawn).split()) / len(" ".join(hypotheses).split()))
        for n in range(1, 5):
            credit = total = 0
            for hypothesis, source, reference in zip(hypotheses, sources, drawn, strict=True):
                h, s, r = ngrams(hypothesis, n), ngrams(source, n), ngrams(reference, n)
                credit += max(0, (h & r).total() - sum(count for gram, count in (h & s).items() if gram not in r))
                total += h.total()
            log_score += math.log(credit / total) / 4
        scores.append(100 * math.exp(log_score))
    return sum(scores) / 500


def test_gleu_follows_its_formula():
    rng = random.Random(1)
    sources = [rng.choices("abcd", k=14) for _ in range(5)]
    references = [[" ".join(mutated(source, rng)) for _ in range(rng.randint(1, 3))] for source in sources]
    texts = [lines[0] + " a" for lines in references], [" ".join(source) for source in sources], references
    assert gleu(*texts).score == pytest.approx(reference_gleu(*texts))
    assert gleu([""], ["a"], [["a"]]).score == 0


@pytest.mark.parametrize(("part", "published"), [("test", 40.5430), ("dev", 38.2146)])
def test_gleu_of_jfleg_sources_is_the_published_one(real_data, part, published):
    stem = real_data / "jfleg" / part
    config = ScoreConfig(metric="gleu", hyp=f"{stem}.src", src=f"{stem}.src", ref=[f"{stem}.ref{n}" for n in range(4)])
    assert score_files(config)[0].score == pytest.approx(published, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jfleg/test.ref.m2", "ua-gec/test.m2"])
def test_an_annotators_own_corrections_score_about_100(real_data, name):
    gold = list(read_m2(str(real_data / name)))
    assert max_match([sentence.corrected()[0] for sentence in gold], gold).score > 99.5


@pytest.fixture
def files(tmp_path):
    references = ["She walked home yesterday .", "It is fine as it is ."]
    sources = [SOURCE, references[1]]
    blocks = "".join(format_m2(annotate(source, [one])) for source, one in zip(sources, references, strict=True))
    texts = {"src": sources, "ref": references, "hyp": [references[0], "It is good as it is ."], "m2": [blocks]}
    return {name: write_lines(tmp_path / name, lines) for name, lines in texts.items()}


@pytest.mark.parametrize("metric", ["gleu", "m2"])
def test_plain_references_and_m2_give_one_score(files, metric):
    plain = score_files(ScoreConfig(metric=metric, hyp=files["hyp"], src=files["src"], ref=[files["ref"]]))
    assert 0 < plain[0].score < 100
    assert plain == score_files(ScoreConfig(metric=metric, hyp=files["hyp"], ref=[files["m2"]]))


def test_the_command_prints_precision_and_recall(files):
    result = command(
        "nmt-score", "metric=M2", f"ref={files['m2']}", "format=json", input=Path(files["hyp"]).read_text()
    )
    expected = {"metric": "m2", "precision": 50, "recall": 100, "correct": 1, "proposed": 2, "gold": 1}
    assert json.loads(result.stdout).items() >= expected.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hyp": "hyp", "ref": ["ref"]}, "needs src=FILE"),
        ({"hyp": "hyp", "ref": ["m2", "ref"]}, "the only ref"),
        ({"hyp": "m2", "ref": ["m2"]}, "give the corrected text"),
        ({"hyp": "short", "ref": ["m2"]}, "has 1 lines, but .* has 2 sentences"),
        ({"hyp": "hyp", "ref": ["m2"], "lowercase": True}, "case-sensitive"),
    ],
)
def test_what_cannot_be_scored_is_rejected(files, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "short", ["One ."])
    with pytest.raises(nmt.UserError, match=message):
        score_files(ScoreConfig(metric="m2", **options))


@pytest.mark.slow
@pytest.mark.skipif(not Path(executable("errant_compare")).exists(), reason="ERRANT is not installed")
def test_errant_reads_our_m2(tmp_path):
    sources = ["a b c d e", "f g", "", "h i"]
    for name, texts in {"ours": ["x b d e y", "f g", "", "h z"], "gold": ["x b d e y", "f g !", "", "h i"]}.items():
        blocks = [format_m2(annotate(source, [text])) for source, text in zip(sources, texts, strict=True)]
        (tmp_path / name).write_text("".join(blocks))
    result = command("errant_compare", "-hyp", "ours", "-ref", "gold", "-cat", "1", cwd=tmp_path)
    assert re.search(r"F0\.5\n3\t1\t1\t", result.stdout), result.stdout + result.stderr


def test_scores_by_type_use_the_files_types_and_add_up_to_the_whole(run, tmp_path):
    edits = ["1 2|||R:VERB:SVA|||walks", "3 3|||ArtOrDet|||the"]
    rows = ["S She walk to station now", *(f"A {edit}|||REQUIRED|||-NONE-|||0" for edit in edits)]
    (tmp_path / "gold.m2").write_text("\n".join(rows))
    (tmp_path / "out").write_text("She walks to station now .\n")
    details = nmt.score(tmp_path / "out", tmp_path / "gold.m2", by_type=True).details["m2"]
    counts = {name: (one["correct"], one["proposed"], one["gold"]) for name, one in details["types"].items()}
    assert counts == {"DET": (0, 0, 1), "VERB:SVA": (1, 1, 1), "PUNCT": (0, 1, 0)}
    assert (details["correct"], details["proposed"], details["gold"]) == (1, 2, 2)
    table = run("score", f"hyp={tmp_path / 'out'}", f"ref={tmp_path / 'gold.m2'}", "by_type=true").splitlines()
    assert table[3].split() == ["VERB:SVA", "1", "1", "1", "100.00", "100.00", "100.00"]
    plain = nmt.score(["A dog"], ["The dog"], sources=["A dog"], metric="m2", by_type=True)
    assert list(plain.details["m2"]["types"]) == ["DET"]
    with pytest.raises(nmt.UserError, match="needs metric=m2"):
        nmt.score(["a"], ["a"], by_type=True)
