"""Distillation. The oracle is an ordinary run on the teacher's translations, made by hand."""

import shutil
from dataclasses import replace

import multilingual
import pretrained
import pytest
import sacrebleu
import torch
from helpers import PAIRS, interrupted_fit, model_weights, small_run, small_run_keys, snapshot, write_lines
from processes import two_nodes
from torch.testing import assert_close

import nmt
from nmt.data.prepared import open_prepared
from nmt.formats.model_folder import load_spec
from nmt.models.config import load_preset
from nmt.train.distillation import report, stages
from nmt.train.distillation.student import sized_for
from nmt.train.distillation.teacher import Teacher

pytestmark = pytest.mark.slow
SOURCES, TARGETS = map(list, zip(*PAIRS[:120], strict=True))
MONOLINGUAL = [source for source, _ in PAIRS[200:240]]


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(report, "_MAX_REPEATS", 2)


@pytest.fixture
def folder(tmp_path):
    for name, pairs in (("train", PAIRS[:120]), ("valid", PAIRS[1500:1510])):
        for side, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            write_lines(tmp_path / f"{name}.{side}", lines)
    return tmp_path


@pytest.fixture
def config(folder, trained):
    config = small_run(folder, folder / "student", max_steps=4)
    config.teacher, config.distillation.precision = str(trained), "fp32"
    return config


def like_the_teacher(config, **changes):
    config.model, config.data.vocab_size = nmt.TransformerConfig(width=64, feed_forward=128, **changes), None
    return config


def trained_pairs(out, key):
    data = open_prepared(out / "prepared")
    rows = data.sample_rows(key, 10**6)
    sides = (data.tokenizers.source, data.source), (data.tokenizers.target, data.target)
    return list(zip(*(tokenizer.decode(sentences.lists(rows)) for tokenizer, sentences in sides), strict=True))


def test_a_student_is_an_ordinary_run_on_its_teachers_translations(config, folder, translator):
    config.data.mix["news"] = nmt.CorpusConfig(src=write_lines(folder / "news", ["", *MONOLINGUAL]), weight=2)
    config.distillation = nmt.DistillationConfig(references=0.25, beam=2, precision="fp32")
    by_hand = small_run(folder, folder / "by-hand", max_steps=4)
    by_hand.data.train.weight = 0.25
    for name, lines, weight in (("teacher", SOURCES, 0.75), ("news", MONOLINGUAL, 2)):
        pairs = zip(lines, translator.translate(lines, beam=2), strict=True)
        by_hand.data.mix[name] = nmt.CorpusConfig(pairs=pairs, weight=weight)
    assert_close(model_weights(nmt.fit(config)), model_weights(nmt.fit(by_hand)), atol=0, rtol=0)


def test_the_command_ends_with_a_table_and_run_yaml_repeats_it(folder, trained, translator, run):
    keys = small_run_keys(folder, folder / "student")
    table = run("train", "recipe=student", f"teacher=[{trained},{trained}]", *keys, "train.max_steps=4")
    header, teacher, student, fastest = (line.split() for line in table.splitlines())
    assert header == ["model", "BLEU", "chrF", "words/s", "speedup", "weights"]
    sources, references = zip(*PAIRS[1500:1510], strict=True)
    with nmt.Translator.load(folder / "student", precision="int8") as ours:
        outputs = translator.translate(sources), ours.translate(sources, beam=1, shortlist=True)
    for row, lines in zip((teacher, fastest), outputs, strict=True):
        scores = (metric(lines, [references]).score for metric in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf))
        assert row[-5:-3] == [f"{score:.2f}" for score in scores]
    weights = sum(tensor.numel() for tensor in model_weights(trained).values())
    assert (teacher[-1], student[0]) == (f"{2 * weights / 1e6:.1f}M", "student")
    assert run("train", "recipe=student", f"teacher=[{trained},{trained}]", *keys, "train.max_steps=4") == table
    run("train", f"--config-dir={folder / 'student'}", "--config-name=run", "out=again")
    assert_close(model_weights(folder / "again"), model_weights(folder / "student"), atol=0, rtol=0)


def test_held_out_pairs_have_real_references_and_no_translation_of_them_is_trained_on(config, folder):
    config.data = nmt.DataConfig(train=[(source, f"{target} Echt.") for source, target in PAIRS[:120]], vocab_size=500)
    config.distillation.references = 0
    valid = open_prepared(nmt.fit(config) / "prepared").valid
    assert len(valid) == 6 and all(target.endswith("Echt.") for _, target in valid)
    distilled = dict(trained_pairs(folder / "student", "data.mix.teacher"))
    assert distilled.keys() == set(SOURCES) - dict(valid).keys() and "Echt" not in "".join(distilled.values())


def test_a_run_resumes_without_translating_again_and_refuses_changes(config, folder, trained_copy, monkeypatch):
    config = like_the_teacher(config, encoder_layers=1, decoder_layers=1)
    unbroken = nmt.fit(replace(config, out=str(folder / "unbroken")))
    interrupted_fit(config, after_updates=2)
    monkeypatch.setattr(stages, "translate_file", None)
    before = snapshot(folder / "student")
    with nmt.Translator.load(trained_copy) as other:
        other.model.head.weight.data += 1
        other.save(folder / "other")
    changes = [{"teacher": str(folder / "other")}, {"distillation": replace(config.distillation, beam=3)}]
    changes += [
        {"data": replace(config.data, mix={"more": nmt.CorpusConfig(src=str(folder / "valid.en"))})},
        {"data": replace(config.data, train=PAIRS[:100])},
        {"teacher": None, "distillation": nmt.DistillationConfig()},
    ]
    for change in changes:
        with pytest.raises(nmt.UserError, match="holds another run"):
            nmt.fit(replace(config, **change))
        assert snapshot(folder / "student") == before
    moved = replace(config, teacher=str(trained_copy))
    assert_close(model_weights(nmt.fit(moved)), model_weights(unbroken), atol=0, rtol=0)


def test_a_run_that_failed_before_training_may_change_and_loses_no_file(config, folder, trained_copy, monkeypatch):
    (folder / "student/distilled").mkdir(parents=True)
    config.data.mix["news"] = nmt.CorpusConfig(src=write_lines(folder / "student/distilled/news.txt", MONOLINGUAL))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("nmt.train.fit.Trainer", None)
        nmt.fit(like_the_teacher(config, encoder_layers=1, decoder_layers=1))
    before = set((folder / "student/distilled").iterdir())
    config.distillation.beam = 1
    nmt.fit(like_the_teacher(config, encoder_layers=1, decoder_layers=2))
    assert before < set((folder / "student/distilled").iterdir())
    assert_close(model_weights(folder / "student/distilled/teacher-layers"), model_weights(trained_copy))
    shutil.rmtree(folder / "student/distilled/teacher-layers")
    for path in (folder / "student/distilled").glob("data.*"):
        path.unlink()
    config.train.max_steps += 1
    nmt.fit(config)


def test_a_label_is_not_given_to_an_import_as_text(config):
    config.teacher = str(pretrained.checkpoint("t5"))
    prefixes = [
        Teacher(config).options(nmt.CorpusConfig(tag=tag), config)["source_prefix"] for tag in ("<news>", "fix:")
    ]
    assert prefixes == ["", "fix: "]


def test_a_teacher_of_one_language_does_not_teach_two(config):
    config.target_lang, config.data.mix["fr"] = "de", nmt.CorpusConfig(pairs=PAIRS[:5], target_lang="fr")
    with pytest.raises(nmt.UserError, match="several target languages"):
        nmt.fit(config)


def test_a_student_is_kept_if_it_can_have_no_shortlist_or_table(config, caplog):
    config.data.train, config.data.vocab_size = nmt.CorpusConfig(pairs=PAIRS[:9], tag="<a>"), None
    config.data.mix["other"] = nmt.CorpusConfig(pairs=PAIRS[9:18], tag="<b>")
    assert load_spec(nmt.fit(config)) and "has no shortlist" in caplog.text and "cannot be compared" in caplog.text


def test_a_run_without_a_teacher_is_refused_one_before_any_translation(config, monkeypatch):
    nmt.fit(replace(config, teacher=None, distillation=nmt.DistillationConfig()))
    monkeypatch.setattr(stages, "translate_file", None)
    with pytest.raises(nmt.UserError, match="holds another run"):
        nmt.fit(config)


def test_a_deeper_student_of_equal_sizes_starts_as_its_teacher(config, folder, translator):
    config.train.valid_init = False
    nmt.fit(like_the_teacher(config, encoder_layers=3, decoder_layers=2))
    with nmt.Translator.load(folder / "student/distilled/teacher-layers", precision="fp32") as start:
        assert len(start.model.encoder) == 3 and start.translate(SOURCES[:9]) == translator.translate(SOURCES[:9])
    assert not torch.equal(
        *(
            model_weights(one)["encoder.2.feed_forward.output.weight"]
            for one in (folder / "student", folder / "student/distilled/teacher-layers")
        )
    )


@pytest.mark.parametrize("name", ["t5", "marian", "mbart"])
def test_a_student_of_an_import_takes_its_first_layers_and_its_languages(name, config, folder):
    teacher = multilingual.published(name) if name == "mbart" else pretrained.checkpoint(name)
    sizes = {key: getattr(load_spec(teacher).config, key) for key in ("width", "feed_forward", "heads")}
    config.teacher, config.model = str(teacher), nmt.TransformerConfig(**sizes, encoder_layers=2, decoder_layers=1)
    config.data = nmt.DataConfig(
        train=[(source[:12].strip(), target[:12]) for source, target in PAIRS[:60]], grow_vocab=False
    )
    config.distillation.beam = 1
    if name == "mbart":
        config.source_lang, config.target_lang = "en", "de"
    else:
        config.data.train.tag = "in German:"
    out = nmt.fit(config)
    with (
        nmt.Translator.load(teacher, precision="fp32") as theirs,
        nmt.Translator.load(out / "distilled/teacher-layers") as start,
    ):
        for side in ("encoder", "decoder"):
            for ours, original in zip(getattr(start.model, side), getattr(theirs.model, side), strict=False):
                assert_close(ours.state_dict(), original.state_dict())
        options = {"source_lang": "en", "target_lang": "de"} if name == "mbart" else {"source_prefix": "in German: "}
        (path,) = (out / "distilled").glob("*.target-*")
        expected = theirs.translate([source for source, _ in config.data.train.pairs], beam=1, **options)
        assert path.read_bytes().decode().split("\n")[:-1] == expected
    with nmt.Translator.load(out, precision="int8") as student:
        assert student.translate(["Our doctor"], shortlist=True)


def test_a_wide_teacher_gets_the_larger_preset_unless_the_user_chose():
    tiny, base, small, wide = map(
        load_preset, ("student_tiny", "student_base", "transformer_small", "transformer_base")
    )
    assert sized_for(small, tiny, ()) == sized_for(wide, tiny, ["model"]) == tiny and sized_for(wide, tiny, ()) == base
    assert sized_for(wide, tiny.replace(dropout=0.2), ["model.decoder_layers"]) == base.replace(
        decoder_layers=1, dropout=0.2
    )


def test_a_segmented_teacher_teaches_in_its_subwords(config, folder):
    pairs = [(source, target.replace("e", "e@@ ").replace("@@  ", " ")) for source, target in PAIRS[:120]]
    config.data = nmt.DataConfig(train=pairs, tokenizer="none")
    teacher = replace(config, out=str(folder / "teacher"), teacher=None, distillation=nmt.DistillationConfig())
    config.teacher = str(nmt.fit(replace(teacher, train=nmt.LoopConfig(max_steps=30))))
    with pytest.raises(nmt.UserError, match=r"set data\.tokenizer=none"):
        nmt.fit(replace(config, data=replace(config.data, tokenizer=None)))
    assert "e@@ " in "".join(target for _, target in trained_pairs(nmt.fit(config), "data.mix.teacher"))


def test_a_correctors_student_corrects_and_synthetic_errors_keep_their_targets(config, folder):
    clean = nmt.CorpusConfig(clean=str(folder / "train.en"))
    teacher = replace(config, out=str(folder / "teacher"), teacher=None, distillation=nmt.DistillationConfig())
    config.teacher = str(nmt.fit(replace(teacher, data=nmt.DataConfig(train=clean, vocab_size=400))))
    with pytest.raises(nmt.UserError, match="nothing to translate"):
        nmt.fit(replace(config, data=nmt.DataConfig(train=clean)))
    config.data.train = nmt.CorpusConfig(src=write_lines(folder / "learners", MONOLINGUAL))
    assert load_spec(nmt.fit(config)).corrects


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("teacher=absent/", "is not a model folder"),
        ("data.valid.tgt=absent", "absent"),
        ("data.valid_sets.more.path=absent", "absent"),
        ("data.tokenizer=absent", "absent"),
        ("data.train.src=/dev/stdin", "not a pipe"),
        ("data.mix.teacher.src=train.en", "choose another name"),
        ("data.valid.tgt=null", "give either both"),
    ],
)
def test_a_mistake_is_one_line_before_any_translation(change, expected, folder, trained, run, monkeypatch):
    monkeypatch.setattr(stages, "translate_file", None)
    keys = dict(key.split("=") for key in (f"teacher={trained}", *small_run_keys(folder, "out"), change))
    assert expected in run("train", *map("=".join, keys.items()), fails=True)
    assert "without teacher" in run("train", *small_run_keys(folder, "out"), "distillation.beam=2", fails=True)


def test_two_nodes_share_the_translation_and_train_one_student(folder, trained, translator):
    keys = [*small_run_keys(folder, "student"), f"teacher={trained}", "distillation.precision=fp32"]
    with two_nodes(folder, "-m", "nmt.cli.train", *keys, "train.max_steps=2") as nodes:
        assert [node.wait(200) for node in nodes] == [0, 0]
    assert [(folder / f"stdout {rank}").read_text().count("student") for rank in range(2)] == [2, 0]
    assert trained_pairs(folder / "student", "data.mix.teacher") == list(
        zip(SOURCES, translator.translate(SOURCES), strict=True)
    )
