"""nmt-clean and nmt.clean, and the warning of nmt-train."""

import gzip
import json
import logging
import random
import shlex
import subprocess
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import PAIRS, executable
from processes import run_python, script_environment

import nmt
from nmt.data.corpus import read_pairs
from nmt.data.filters import language_id
from nmt.data.prepare import prepare

GOOD = PAIRS[:1500]
A, B, C = GOOD[:3]
pytestmark = pytest.mark.skipif(not language_id.is_installed(), reason="pycld2 is not installed")


def tsv(pairs):
    return "".join("\t".join(pair) + "\n" for pair in pairs)


def rows(path):
    return [tuple(line.split("\t")) for line in Path(path).read_bytes().decode().split("\n")[:-1]]


@pytest.fixture
def clean(tmp_path):
    """Returns the kept pairs, and the reason for each rejected line."""

    def clean(data, **options):
        report = nmt.clean(data, tmp_path / "out", rejected=tmp_path / "rejected", **options)
        kept = list(read_pairs(nmt.CorpusConfig(path=str(tmp_path / "out")), "data", "utf-8"))
        reasons = {int(number): reason for _, _, reason, number in rows(tmp_path / "rejected")}
        assert (report.kept, report.rejected) == (len(kept), Counter(reasons.values()))
        return kept, reasons

    return clean


def with_noise(good):
    """The kinds and the pairs of a corpus of which half is bad."""
    rng = random.Random(0)
    makers = {
        "copy": lambda source, target: (source, source),
        "language": lambda source, target: (target, source),
        "markup": lambda source, target: (f"<li>{source}</li>", f"<li>{target}</li>"),
        "mojibake": lambda source, target: (source, f"„{target}“".encode().decode("cp1252", "replace")),
        "misaligned": lambda source, target: (source, rng.choice(good)[1]),
        "truncated": lambda source, target: (source, target[: len(target) // 2].strip()),
    }
    mixed = [("", pair) for pair in good]
    mixed += [(kind := rng.choice(list(makers)), makers[kind](*pair)) for pair in good]
    rng.shuffle(mixed)
    return zip(*mixed, strict=True)


def assert_separates(clean, good):
    kinds, pairs = with_noise(good)
    kept, reasons = clean(pairs)
    assert kept == [pair for number, pair in enumerate(pairs, 1) if number not in reasons]
    totals, caught = Counter(kinds), Counter(kinds[number - 1] for number in reasons)
    assert caught[""] <= 0.03 * totals[""]
    assert [kind for kind in totals if kind and caught[kind] < 0.85 * totals[kind]] == []
    assert sum(kinds[number - 1] == reason for number, reason in reasons.items()) > 0.85 * len(reasons)


def test_half_a_corpus_of_noise_is_found(clean):
    assert_separates(clean, GOOD)


@pytest.mark.slow
def test_noise_in_multi30k_is_found(clean, real_data):
    sides = ((real_data / "multi30k" / f"train.{side}").read_text("utf-8").split("\n")[:7000] for side in ("en", "de"))
    assert_separates(clean, [(source.strip(), target.strip()) for source, target in zip(*sides, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_news_that_is_shifted_by_a_line_is_found(clean, real_data, share):
    news = list(read_pairs(nmt.CorpusConfig(path=str(real_data / "wmt-news/train.tsv.gz")), "data", "utf-8"))
    good = round(len(news) * (1 - share))
    _, reasons = clean(news[:good] + [(one[0], other[1]) for one, other in pairwise(news[good:])])
    lost = sum(number <= good for number in reasons)
    assert lost < 0.045 * good and len(reasons) - lost > 0.8 * (len(news) - good)


def test_many_rows_with_stray_tabs_or_between_stray_quotes_lose_no_text(clean, save):
    tabs = tsv(GOOD[:1100]) + tsv((source, "\t".join(target.rsplit(" ", 1))) for source, target in GOOD[1100:1130])
    kept, reasons = clean(save(tabs, "tabs.tsv"), skip=["truncated"])
    assert {*kept} <= {*GOOD} and [reasons[number] for number in range(1101, 1131)] == ["malformed"] * 30
    lines = [",".join(pair) for pair in GOOD[:60]]
    kept, _ = clean(save("\n".join(["source,target", f'"{lines[0]}', *lines[1:59], f'{lines[59]}",x']), "quotes.csv"))
    assert kept == GOOD[1:59]


def test_test_sets_are_utf8_and_may_have_the_corpus_columns(clean, save):
    pairs = [pair for pair in GOOD if "Ä" in pair[1]][:5]
    records = [json.dumps({"a": source, "b": target}, ensure_ascii=False) + "\n" for source, target in pairs]
    corpus = nmt.CorpusConfig(path=save("".join(records).encode("latin-1"), "corpus.jsonl"), columns=["a", "b"])
    tests = [save(pairs[0][1], "test.de"), save(records[1], "test.jsonl")]
    assert clean(corpus, encoding="latin-1", test_sets=tests)[1] == {1: "overlap", 2: "overlap"}


def test_a_models_files_are_not_overwritten(trained_copy):
    with pytest.raises(nmt.UserError, match="belongs to the model"):
        nmt.clean(GOOD[:5], trained_copy / "model.safetensors")


def test_duplicates_ignore_case_spacing_and_punctuation_but_other_translations_stay(clean):
    other = (A[0], A[1].replace(" ", " doch ", 1))
    kept, reasons = clean([A, (A[0].upper(), A[1].replace(" ", "  ") + "!"), other, B, A])
    assert (kept, reasons) == ([A, other, B], {2: "duplicate", 5: "duplicate"})


def test_a_rejected_pair_makes_no_later_pair_a_duplicate(clean):
    assert clean([(A[0], A[1] + "\ufffd"), A]) == ([A], {1: "mojibake"})


def test_a_correctors_corpus_keeps_its_copies_and_its_changes_of_case(clean):
    texts = [source for source, _ in GOOD[:400]]
    pairs = [(text, text) for text in texts] + [(text.lower().rstrip("."), text) for text in texts[:200]]
    assert clean([*pairs, pairs[0]]) == (pairs, {601: "duplicate"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.en", f"{A[0].lower()}\n\n{B[0]}\n"),
        ("test.de", f"{A[1]}\r\n{B[1].rstrip('.')} .\r\n"),
        ("test.tsv", tsv([(A[0], "Anders."), ("Other.", B[1])])),
        ("test.jsonl", "".join(json.dumps({"src": "Other.", "tgt": pair[1]}) + "\n" for pair in (A, B))),
        ("test.m2", f"S {A[0]}\n\nS {B[0]}\n"),
    ],
    ids=lambda value: value[:10],
)
def test_a_pair_that_shares_a_side_with_a_test_set_is_rejected(clean, save, name, content):
    assert clean([A, B, C], test_sets=[save(content, name)]) == ([C], {1: "overlap", 2: "overlap"})


def test_rules_can_be_switched_off(clean):
    _, pairs = with_noise(GOOD[:300])
    skip = ["mojibake", "markup", "copy", "language", "misaligned", "truncated"]
    assert clean([*pairs, pairs[0]], skip=[*skip, "duplicate"]) == ([*pairs, pairs[0]], {})
    assert set(clean(pairs, skip=skip[1:])[1].values()) == {"mojibake"}


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("{}\t{}\n", [b"one cell\n", b"a\tb\tc\n", b"caf\xe9\tKaffee\n", b"a\rb\tc\n", b"a\t" + b"b" * 2**21 + b"\n"]),
        ('"{}","{}"\n', [b"one cell\n", b"a,b,c\n", b'"a" b,c\n', b'a,"never closed\n']),
        ('{{"src": "{}", "tgt": "{}"}}\n', [b'{"src": "a\n', b'{"src": "a"}\n', b'{"src": 1, "tgt": "a"}\n']),
    ],
    ids=["tsv", "csv", "jsonl"],
)
def test_bad_rows_are_rejected_and_the_rest_is_read(clean, save, good, bad):
    lines = [b"source,target\n"] * good.startswith('"') + [good.format(*pair).encode() for pair in GOOD[:30]]
    for index, line in enumerate(bad):
        lines.insert(3 + 4 * index, line)
    assert clean(save(b"".join(lines))) == (GOOD[:30], {4 + 4 * index: "malformed" for index in range(len(bad))})


def test_a_table_may_start_with_a_line_of_json(clean, save):
    assert clean(save('{"id": 1}\n' + tsv([A, B]))) == ([A, B], {1: "malformed"})


@pytest.mark.parametrize("seed", range(6))
def test_every_row_of_random_text_is_kept_or_rejected(clean, seed):
    rng = random.Random(seed)
    pieces = rng.sample(
        ['"', "<a>", "\0", "\u2028", "\ufeff", "ß", "中", "...", " ", "word ", "7", "\t", "\U0010ffff"], 4
    )
    pairs = [tuple("".join(rng.choices(pieces, k=rng.randrange(30))) for _ in "st") for _ in range(600)]
    kept, reasons = clean(pairs, skip=["mojibake", "markup"], source_lang="en", target_lang="de")
    trimmed = [tuple(text.removeprefix("\ufeff").strip() for text in pair) for pair in pairs]
    assert kept == [pair for number, pair in enumerate(trimmed, 1) if number not in reasons]


def test_aligned_files_keep_their_line_numbers_and_the_rejected_text(clean, save, tmp_path):
    source, target = save(f"{A[0]}\n\na\tb\n".encode() + b"\xff\n" + B[0].encode(), "en"), f"{A[1]}\nx\ny\nz\n{B[1]}\n"
    assert clean(nmt.CorpusConfig(src=source, tgt=save(gzip.compress(target.encode()), "de")))[0] == [A, B]
    expected = [("", "x", "empty", "2"), (r"a\tb", "y", "malformed", "3"), ("\ufffd", "z", "malformed", "4")]
    assert rows(tmp_path / "rejected") == expected


@pytest.mark.parametrize(
    "pairs", [[A], [("", "")], [("a " * 5000, "b " * 5000)], [(f"{n}", f"{n}") for n in range(300)]]
)
def test_a_corpus_that_teaches_nothing_is_not_judged(clean, pairs):
    assert clean(pairs)[0] == [(source.strip(), target.strip()) for source, target in pairs if source]


def test_a_wholly_misaligned_corpus_is_reported(clean, caplog):
    kept, _ = clean([(one[0], other[1]) for one, other in pairwise(GOOD)], skip=["truncated"])
    assert len(kept) > 0.97 * len(GOOD) and "most of it is misaligned" in caplog.text


def test_without_pycld2_the_other_rules_work(clean, monkeypatch, caplog):
    monkeypatch.setattr(language_id, "pycld2", None)
    monkeypatch.setattr(language_id, "_codes", dict)
    assert clean([A, B[::-1], (C[0], C[0])], source_lang="en", target_lang="de") == ([A, B[::-1]], {3: "copy"})
    assert "pip install pycld2" in caplog.text


def test_the_command_writes_pairs_to_stdout_and_the_report_to_stderr(run, save, caplog):
    assert run("clean", f"data.path={save(tsv([A, (B[0], B[0]), C]))}") == tsv([A, C])
    assert f"Kept 2 of 3 pairs (66.7%).\ncopy: 1 (33.3%)\n  line 2: {B[0][:20]}" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give either data.path"),
        ("data.src=in", "give either data.path"),
        ("data.path=absent", "cannot read absent"),
        ("data.path=in output=./in", "output is the same file as data.path"),
        ("data.path=in test_sets=text rejected=text", "rejected is the same file as test_sets"),
        ("data.path=in rejected=-", "output needs a file of its own"),
        ("data.src=- data.tgt=-", "cannot both be standard input"),
        ("data.path=in skip=[langauge]", "did you mean language"),
        ("data.path=in target_lang=germna", "German"),
        ("data.path=in min_score=-3", "no effect without model"),
        ("data.path=text output=old", "has 1 column(s) but needs 2"),
        ("data.path=empty output=old", "has no pairs"),
        ("data.path=fields output=old", "data.columns"),
        ("data.src=in data.tgt=text output=old", "same number of lines"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(run, save, tmp_path, arguments, message):
    files = {"in": tsv([A, B]), "text": "One.\nTwo.\nThree.\n", "empty": "", "fields": '{"a": "b"}\n', "old": "old"}
    for name, content in files.items():
        save(content, name)
    assert message in run("clean", *arguments.split(), fails=True)
    assert {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([A], {"skipp": []}, "did you mean skip"),
        ([A], {"workers": 0}, "at least 1"),
        ([A[0]], {}, "must be two strings"),
        (nmt.CorpusConfig(pairs=[A], tag="<bt>"), {}, "remove the rest"),
    ],
)
def test_python_callers_get_user_errors(clean, data, options, message):
    with pytest.raises(nmt.UserError, match=message):
        clean(data, **options)


@pytest.mark.slow
def test_a_compressed_pipe_on_three_workers_gives_what_a_file_does_on_one(clean, save, tmp_path):
    text = tsv(tuple(with_noise(GOOD))[1]).encode() * 5
    clean(save(text), workers=1)
    command = [executable("nmt-clean"), "data.path=-", "workers=3", f"rejected={tmp_path / 'piped.gz'}"]
    result = subprocess.run(
        command, input=gzip.compress(text), capture_output=True, env=script_environment(), check=True
    )
    assert result.stdout == (tmp_path / "out").read_bytes() and result.stderr.count(b"Kept ") == 1
    assert gzip.decompress((tmp_path / "piped.gz").read_bytes()) == (tmp_path / "rejected").read_bytes()


def test_the_rules_need_no_torch():
    assert run_python("-c", "import nmt, sys; nmt.clean; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.slow
def test_a_model_rejects_the_pairs_that_it_scores_low(clean, trained, translator):
    wrong = [(one[0], other[1]) for one, other in zip(GOOD[300:400], GOOD[400:], strict=False)]
    pairs, options = GOOD[:300] + wrong, {"model": trained, "devices": "cpu", "skip": ["misaligned", "truncated"]}
    _, reasons = clean(pairs, target_lang="de", **options)  # which this model does not record
    assert sum(number > 300 for number in reasons) > 85 and sum(number <= 300 for number in reasons) < 9
    scores = [one.score for one in translator.score(*zip(*pairs, strict=True))]
    _, reasons = clean(pairs, min_score=-2.0, **options)
    clear = {number: score < -2 for number, score in enumerate(scores, 1) if abs(score + 2) > 0.2}
    assert {number: reasons.get(number) == "model" for number in clear} == clear and len(set(clear.values())) == 2


def warnings_of_prepare(corpus, folder, caplog):
    caplog.clear()
    prepare(nmt.DataConfig(train=corpus, tokenizer="none"), folder)
    return [
        record.message for record in caplog.records if record.levelno == logging.WARNING and record.module == "warning"
    ]


def test_training_names_the_noise_and_a_command_that_removes_it(run, save, tmp_path, caplog):
    _, pairs = with_noise(GOOD)
    dirty = nmt.CorpusConfig(path=save(tsv(pairs + pairs[:500]), "dirty corpus.tsv"))
    (warning,) = warnings_of_prepare(dirty, tmp_path / "a", caplog)
    assert all(f"{kind} " in warning for kind in ("copy", "language", "markup", "misaligned", "truncated"))
    assert "duplicate 14%" in warning and not warnings_of_prepare(dirty, tmp_path / "a", caplog)  # it is prepared
    run("clean", *shlex.split(warning.partition("nmt-clean ")[2]))
    assert not warnings_of_prepare(nmt.CorpusConfig(path="clean.tsv"), tmp_path / "b", caplog)


def test_training_warns_when_one_side_has_lost_a_line(tmp_path, caplog):
    for name, pairs in (("sound", PAIRS), ("shifted", [(one[0], other[1]) for one, other in pairwise(PAIRS)])):
        warnings_of_prepare(nmt.CorpusConfig(pairs=pairs), tmp_path / name, caplog)
        assert ("do not seem to translate each other" in caplog.text) == (name == "shifted")


def test_training_is_silent_on_a_correctors_corpus(tmp_path, caplog):
    pairs = [(source.lower() if index % 3 else source, source) for index, (source, _) in enumerate(GOOD)]
    assert not warnings_of_prepare(nmt.CorpusConfig(pairs=pairs), tmp_path / "a", caplog)


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"path": "wmt-news/dev.tsv.gz"},
        {"path": "tatoeba/en-zh.train.tsv.gz"},
        {"src": "ntrex/news.en", "tgt": "ntrex/news.zh"},
        {"src": "markup/dev-glossary.en", "tgt": "markup/dev-glossary.de"},
        {"src": "jfleg/dev.src", "tgt": "jfleg/dev.ref0"},
    ],
    ids=lambda files: next(iter(files.values())),
)
def test_a_clean_corpus_stays_whole_and_gets_no_warning(clean, real_data, files, tmp_path, caplog):
    corpus = nmt.CorpusConfig(**{key: str(real_data / name) for key, name in files.items()})
    kept, reasons = clean(corpus)
    assert sum(reason != "duplicate" for reason in reasons.values()) < 0.02 * len(kept)
    assert not warnings_of_prepare(corpus, tmp_path / "a", caplog)
