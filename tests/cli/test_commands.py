"""The commands, called in this process."""

import gzip
import json
import re
from importlib import import_module
from pathlib import Path

import composing
import pytest
import sacrebleu
import sentencepiece
import yaml
from helpers import UNSEEN, events, small_run_keys, write_lines

import nmt
from nmt.formats.model_folder import load_spec
from nmt.models.config import load_preset, preset_names
from nmt.options import walk_options

SOURCES, REFERENCES = map(list, zip(*UNSEEN[:8], strict=True))


def composed(*arguments):
    return composing.composed("train", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", ["données/李 a=b#1,2.txt", "2024", "to German: ", "a\\b \\", "[a,b]", "it's", "true", "2024.10"]
)
def test_a_path_is_taken_as_typed_and_survives_a_config_file(run, text):
    assert composed(f"out={text}").out == text
    printed = run("train", f"out={text}", "--cfg", "job")
    Path("saved.yaml").write_text(printed)
    assert run("train", "--config-name", "saved", "--cfg", "job") == printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model=lstm", "model.cell=GRU", "optim=sgd"], {"model": nmt.LSTMConfig(cell="gru"), "optim": "sgd"}),
        (["model.act=true", "model=universal_small"], {"model": nmt.UniversalConfig(act=True)}),
        (["optim=yellowfin", "optim.window=5"], {"optim": nmt.YellowFinConfig(window=5)}),
        (
            ["model.cell=GRU", "model._target_=a.B", "+model.sizes=[1,2]", "model.path=é/a='b' ${c}"],
            {"model": nmt.CustomConfig("a.B", cell="GRU", sizes=[1, 2], path="é/a='b' ${c}")},
        ),
    ],
)
def test_each_model_and_optimizer_takes_its_options_and_survives_a_config_file(run, arguments, expected):
    assert composed(*arguments) == nmt.TrainConfig(**expected)
    Path("saved.yaml").write_text(printed := run("train", *arguments, "--cfg", "job"))
    assert run("train", "--config-name", "saved", "--cfg", "job") == printed


def test_a_custom_model_may_be_a_users_preset(run):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: a.B\nslots: 2\n")
    printed = run("train", "--config-dir", "conf", "model=mine", "model.slots=3", "model.depth=1", "--cfg", "job")
    assert yaml.safe_load(printed)["model"] == {"_target_": "a.B", "slots": 3, "depth": 1}


def test_a_config_file_with_another_suffix_gets_a_hint(run):
    Path("mine.yml").write_text("seed: 5\n")
    assert "rename mine.yml" in run("train", "--config-name", "mine.yml", fails=True)


def test_a_path_may_start_at_home():
    assert composed("data.train.src=~/a b").data.train.src == str(Path.home() / "a b")


@pytest.mark.parametrize("name", preset_names())
def test_presets_and_defaults_are_the_same_from_python(name):
    assert composed(f"model={name}") == nmt.TrainConfig(model=name)
    assert nmt.TrainConfig().model == load_preset("transformer_small")


def test_overrides_beat_a_config_file_which_beats_the_preset(run):
    Path("conf").mkdir()
    Path("conf/train.yaml").write_text("defaults: [override /model: transformer_base]\nseed: 5\nmodel: {heads: 2}\n")
    config = yaml.safe_load(run("train", "--config-dir", "conf", "--config-name", "train", "seed=7", "--cfg", "job"))
    assert (config["seed"], config["model"]["heads"], config["model"]["width"]) == (7, 2, 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "train.max_epoch=3"], "did you mean train.max_epochs?"),
        (["train", "max_steps=3"], "did you mean train.max_steps?"),
        (["train", "data.path=a"], "did you mean data.train.path?"),
        (["train", "data.train=a"], "choose from data.train.src, data.train.tgt, data.train.path"),
        (["train", "model=google-t5/t5-small"], "give it as init="),
        (["train", "model=runs/ende"], "give it as init="),
        (["train", "model=transformer_smal"], "did you mean transformer_small?"),
        (["train", "model=lstm", "model.heads=2"], "model.heads belongs to another model"),
        (["train", "model=lstm", "model.input_feed=false"], "did you mean model.input_feeding?"),
        (["train", "model=lstm", "model.cell=rnn", "out=x"], "choose from lstm, gru"),
        (["train", "optim=yellowfin", "optim.beta1=0.5"], "optim.beta1 belongs to another optim"),
        (["train", "optim=sgd", "optim.nesterov=true", "optim.momentum=0"], "needs an optim.momentum"),
        (["train", "model=lstm", "model._target_=a.B"], "leave out model="),
        (["train", "model._target_=absent.B", "out=x"], "cannot import the model class"),
        (["train", "model=a.B"], "model._target_=module.Class"),
        (["train", "model.target=a.B"], "model._target_=module.Class"),
        (["train", "seed=x"], "bad value for seed"),
        (["train", "seed=1,2"], "--multirun"),
        (["train", "model.heads=3"], "multiple of model.heads"),
        (["train", "out=x", "model.dropout=1"], "model.dropout must be at least 0 and below 1"),
        (["train", "out=x", "data.train.src=a"], "data.train.tgt"),
        (["train", "out=x", "data.train.path=a", "devices=[cuda:99]"], "there is no cuda:99"),
        (["train", "data.train.path=a"], "give out="),
        (["train", "--config-name", "absent"], "no absent.yaml"),
        (["translate", "bean=2"], "did you mean beam?"),
        (["translate", "beam_size=2"], "did you mean beam?"),
        (["translate", "max_output_len=2"], "did you mean max_output_length?"),
        (["translate", "model=nowhere"], "nowhere is not a model folder"),
        (["translate", "--beam", "4"], "KEY=VALUE"),
        (["score", "hyp=a"], "give ref="),
        (["score", "hyp=a", "ref=b"], "cannot read a"),
        (["score", "ref=b", "metric=blue"], "did you mean bleu?"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, message):
    assert message in run(*arguments, fails=True)


@pytest.mark.parametrize("name", ["train", "translate", "score"])
def test_help_lists_every_option(run, name):
    text = run(name, "--help")
    command = import_module(f"nmt.cli.{name}").main.__self__
    options = [key for key, spec, _ in walk_options(command.schema()) if "is_python_only" not in spec.metadata]
    for prefix, group in command.groups.items():
        options += [key for schema in group.schemas.values() for key, _, _ in walk_options(schema(), f"{prefix}.")]
    assert "Example:" in text and [key for key in options if not re.search(rf"  {key}(=|\.NAME)", text)] == []


@pytest.mark.slow
def test_a_sweep_prepares_its_data_once_and_ends_with_its_scores(run, corpus, tmp_path, monkeypatch):
    trainings, train = [], sentencepiece.SentencePieceTrainer.train
    monkeypatch.setattr(sentencepiece.SentencePieceTrainer, "train", lambda **kwargs: trainings.append(train(**kwargs)))
    table = run("train", *small_run_keys(corpus, "2024"), "train.max_steps=1", "seed=1,2", "--multirun")
    assert [path.name for path in tmp_path.iterdir()] == ["2024"] and len(trainings) == 1
    assert events("2024/seed=1") != events("2024/seed=2")
    head, *rows = map(str.split, table.splitlines())
    assert [(row[0], row[head.index("BLEU")]) for row in rows] == [
        (job, f"{events(f'2024/{job}', 'valid')[-1]['bleu']:.2f}") for job in ("seed=1", "seed=2")
    ]


@pytest.mark.slow
def test_an_option_that_is_given_applies_to_init_though_it_is_the_default(run, corpus):
    options = [key for key in small_run_keys(corpus, "first") if not key.startswith("model.")] + ["train.max_steps=1"]
    run("train", *options, "model=universal_tiny", "model.dropout=0.3")
    for out, given in (("kept", []), ("given", ["model.dropout=0.1"])):
        run("train", *options, "init=first", f"out={out}", *given)
    assert [load_spec(Path(out)).config.dropout for out in ("kept", "given")] == [0.3, 0.1]


def test_the_logged_bleu_is_what_the_commands_give(run, trained, corpus):
    run(
        "translate",
        f"model={trained}",
        f"input={corpus}/valid.en",
        "output=hyp",
        "beam=1",
        "precision=fp32",
        "devices=cpu",
    )
    score = json.loads(run("score", "hyp=hyp", f"ref={corpus}/valid.de", "format=json"))["score"]
    assert score == max(event["bleu"] for event in events(trained, "valid")) > 0


def test_output_formats_and_stats(run, trained, translator):
    options = [
        f"model={trained}",
        f"input={write_lines(Path('李 a=b#1,2'), [SOURCES[0], ''])}",
        "precision=fp32",
        "devices=cpu",
    ]
    best, second = next(translator.search(SOURCES[:1], nbest=2))
    run("translate", *options, "output=out.gz", "stats=stats.json")
    assert gzip.decompress(Path("out.gz").read_bytes()).decode() == f"{best.text}\n\n"
    stats = json.loads(Path("stats.json").read_text())
    assert (stats["sentences"], stats["target_tokens"]) == (2, len(best.tokens)) and stats["seconds"] > 0
    assert [json.loads(line) for line in run("translate", *options, "format=jsonl", "nbest=2").splitlines()] == [
        {"hypotheses": [{"text": one.text, "score": one.score, "warnings": []} for one in (best, second)]},
        {"hypotheses": [{"text": "", "score": 0.0, "warnings": []}]},
    ]
    assert run("translate", *options, "nbest=2").splitlines()[1] == f"1\t{second.score:.4f}\t{second.text}"


def test_a_failure_leaves_the_input_and_the_earlier_output_whole(run, trained, tmp_path, monkeypatch):
    write_lines(Path("in"), SOURCES)
    Path("link").symlink_to("in")
    assert "same file as input" in run("translate", f"model={trained}", "input=in", "output=link", fails=True)
    assert Path("in").read_text().splitlines() == SOURCES

    def fail_half_way(*_):
        yield [[nmt.Hypothesis("first", 0.0, ())]]
        raise OSError("No space left on device")

    Path("out").write_text("earlier\n")
    monkeypatch.setattr("nmt.decode.translate_file.translate_stream", fail_half_way)
    assert "No space left" in run("translate", f"model={trained}", "input=in", "output=out", fails=True)
    assert Path("out").read_text() == "earlier\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "link", "out"]


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ([], sacrebleu.BLEU()),
        (["tokenize=char", "lowercase=true"], sacrebleu.BLEU(tokenize="char", lowercase=True)),
        (["metric=chrF"], sacrebleu.CHRF()),
    ],
)
def test_scores_and_signatures_equal_sacrebleus(run, options, metric):
    hypotheses, others = [line.replace("hat", "Hatte") for line in REFERENCES], [line.lower() for line in REFERENCES]
    Path("hyp").write_bytes("\r\n".join(hypotheses).encode("utf-8-sig"))
    options = [
        *options,
        "hyp=hyp",
        f"ref=[{write_lines(Path('é 1'), REFERENCES)}, '{write_lines(Path('a,b'), others)}']",
    ]
    expected = metric.corpus_score(hypotheses, [REFERENCES, others]).score
    assert json.loads(run("score", *options, "format=json"))["score"] == expected < 100
    assert str(metric.get_signature()) in run("score", *options)
