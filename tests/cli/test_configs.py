"""Overrides, config files and sweeps. Plain Hydra is the oracle wherever it can read the same arguments."""

import json
import logging
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from composing import composed, planned
from helpers import write_lines
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import nmt
from nmt.cli import train
from nmt.models.config import preset_names
from nmt.train.optim.config import OPTIMIZERS
from nmt.train.run.config_yaml import to_yaml

PIECES = [*"a1.,=:#~ \\'\"[]{}()$é李\n\t-", "${x}", "${seed}", "???", "no", "null", "1e5", "2024.10", "010", "true"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([1e-8, 1e22, 0.5]) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "a.b", "no"]), inner),
    max_leaves=3,
)
QUICK = settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def from_file(text, *arguments, name="train"):
    write("mine.yaml", text)
    return composed(name, "--config-name", "mine", *arguments)


def error_of(name, *arguments):
    with pytest.raises(nmt.UserError) as caught:
        planned(name, *arguments)
    return str(caught.value)


def outs(*arguments):
    return [job.config.out for job in planned("train", *arguments, "--multirun")]


@pytest.fixture
def scoring():
    return [f"{key}={write_lines(Path(key).resolve(), ['a b c d e'])}" for key in ("hyp", "ref")]


@pytest.mark.slow
@QUICK
@given(
    model=st.sampled_from(preset_names()) | JSON.map(lambda value: nmt.CustomConfig("a.B", out=value, width=3)),
    optim=st.sampled_from(list(OPTIMIZERS)),
    name=st.sampled_from(["news", "no", "2020", "a.b", "é", "1e5"]),
    texts=st.tuples(TEXTS, TEXTS, TEXTS),
    rate=st.sampled_from([1e-9, 0.1, 3.0]),
)
@example("lstm", "sgd", "a", ("???", "2019", "\\${x}"), 1e-5)
@example("lstm", "sgd", "a", ("a\x85b", "\u2028", "\udce9.txt"), 1e-5)
def test_a_saved_config_gives_the_same_config(model, optim, name, texts, rate):
    corpus = nmt.CorpusConfig(tag=texts[0], columns=[texts[1], 2], path=texts[2], weight=rate)
    config = nmt.TrainConfig(out="a", model=model, optim=optim, data=nmt.DataConfig(mix={name: corpus}))
    config.optim.lr, config.source_lang = rate, "no"
    write("out/run.yaml", f"# A comment.\n{to_yaml(config)}")
    assert composed("train", "--config-dir", "out", "--config-name", "run", "out=b") == replace(config, out="b")


def test_paths_tuples_and_numpy_numbers_are_saved_as_plain_values():
    corpus = nmt.CorpusConfig(path=Path("a/${b}"), columns=(np.int64(2), 1), weight=np.float32(0.5))
    config = nmt.TrainConfig(out=Path("2024.10"), data=nmt.DataConfig(train=corpus, joint_vocab=np.False_))
    plain = nmt.DataConfig(train=nmt.CorpusConfig(path="a/${b}", columns=[2, 1], weight=0.5), joint_vocab=False)
    assert from_file(to_yaml(config)) == nmt.TrainConfig(out="2024.10", data=plain)


@pytest.mark.slow
@QUICK
@given(TEXTS, st.sampled_from(list(Quote)), st.sampled_from([[], ["--multirun"]]))
@example("???", Quote.single, [])
@example(r"\$\{\w+\}|[A-Z]{2,3}", Quote.single, ["--multirun"])
@example("translate English to German: ", Quote.double, [])
def test_text_is_literal_with_or_without_quotes(text, quote, flags):
    assert composed("translate", f"protect={QuotedString(text, quote).with_quotes()}", *flags).protect == text
    if not text.strip().startswith(("'", '"')):
        assert composed("translate", f"source_prefix={text}", *flags).source_prefix == text


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["'a b'", '"a,b"', r"a\,b", r"seed\=1/x", r"'it\'s'", "C:\\data\\x", "'[a]'"])
def test_a_path_is_what_hydra_reads(typed):
    expected = OverridesParser.create().parse_overrides([f"out={typed}"])[0].value()
    assert composed("train", f"out={typed}").out == expected == outs(f"out={typed}")[0]


@pytest.mark.parametrize("name", ["a,b", "'a'", "${x}", r"a\,b", "range(2)"])
def test_a_file_that_exists_is_taken_as_typed(name):
    Path(name).touch()
    assert composed("train", f"data.train.path={name}", "--multirun").data.train.path == name


def test_paths_and_numbers_are_interpolated(monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    config = composed(
        "train",
        "out=runs/é ${seed}-${model.width}-${now:%%}-${oc.env:ABSENT,'x'}-${hydra:job.num}",
        "train.max_steps=${oc.env:STEPS}",
        "optim.warmup_steps=${train.max_steps}",
        "data.mix.news.src=${root}/news.en",
        "+root=my data",
        "seed=3",
    )
    assert (config.out, config.data.mix["news"].src) == ("runs/é 3-256-%-x-0", "my data/news.en")
    assert config.train.max_steps == config.optim.warmup_steps == 7


@pytest.mark.slow
def test_options_are_added_and_deleted():
    text = "seed: 5\ntrain: {max_steps: 9}\ndata: {mix: {a: {src: x}, b: {src: y}}}"
    deleted = ["~seed", "~train.max_steps", "~data.mix.a", "~train.max_epochs"]
    config = from_file(text, *deleted, "+data.vocab_size=9", "++train.patience=2", "++data.mix.c.tag=<c>")
    mix = {"b": nmt.CorpusConfig(src="y"), "c": nmt.CorpusConfig(tag="<c>")}
    assert config == nmt.TrainConfig(data=nmt.DataConfig(mix=mix, vocab_size=9), train=nmt.LoopConfig(patience=2))
    assert from_file("defaults: [override /recipe: gec]", "~recipe") == nmt.TrainConfig()
    assert from_file("defaults: [override /optim: sgd]", "~optim") == nmt.TrainConfig()
    assert composed("train", "+model.width=8", "++optim.lr=1").model.width == 8
    assert composed("train", "recipe=gec", "~model.copy").model.copy is False
    assert composed("train", "~optim.lr", "~model.head_width") == nmt.TrainConfig()
    assert composed("train", "recipe=wmt_transformer", "~optim.lr").optim.lr is None


def test_a_file_keeps_text_values_as_written():
    config = from_file(
        """\ufeffout: 2024.10
seed: 010
language: no
source_lang: ${language}
train: {max_steps: 1e5, recompute: yes, max_minutes: 1_000}
data:
  train: {tag: no, path: 1:30, columns: [no, en]}
  mix: {no: {path: 1e5, columns: [2, 1]}}
model: {dropout: 2e-1}
"""
    )
    assert (config.out, config.seed, config.source_lang, config.model.dropout) == ("2024.10", 10, "no", 0.2)
    assert config.train == nmt.LoopConfig(max_steps=100_000, recompute=True, max_minutes=1000)
    assert type(config.train.max_steps) is int and composed("train", "train.max_steps=1e5").train.max_steps == 100_000
    assert config.data.train == nmt.CorpusConfig(tag="no", path="1:30", columns=["no", "en"])
    assert config.data.mix == {"no": nmt.CorpusConfig(path="1e5", columns=[2, 1])}


def test_included_files_are_read_the_same_way():
    write("data/norwegian.yaml", "train: &a {tag: no}\nmix: {more: {<<: *a, path: 010}}")
    write("experiment/short.yaml", "# @package _global_\ntrain: {max_steps: 5}\nhydra: {run: {dir: 1.10}}")
    config = from_file("defaults: [data: norwegian]\ntrain: {patience: 3}", "+experiment=short", "train.patience=4")
    assert (config.data.train.tag, config.train.max_steps, config.train.patience) == ("no", 5, 4)
    assert config.data.mix == {"more": nmt.CorpusConfig(tag="no", path="010")} and Path(config.out).name == "1.10"


def test_a_custom_model_may_come_from_any_file_and_follows_yamls_rules():
    write("nets/a.yaml", "_target_: a.B\nwidth: 8\nrate: 0.10\ntied: no\nextra: {}")
    expected = nmt.CustomConfig("a.B", width=8, rate=0.1, tied=False, extra={})
    assert from_file("defaults: [nets/a@model]").model == expected


def test_a_folder_that_has_an_options_name_is_no_config_group():
    for name in ("out", "model", "seed"):
        Path(name).mkdir()
    assert from_file("", "out=x", "seed=2") == nmt.TrainConfig(out="x", seed=2)
    assert from_file("", "model=x", name="translate").model == "x"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nout: données".encode("cp1252"), "line 2 of .*mine.yaml is not UTF-8"),
        ("seed: 1".encode("utf-16"), "line 1 of .*mine.yaml is not UTF-8"),
        ("train:\n\tmax_steps: 1", "mine.yaml: .*line 2"),
        ("seed: 1\nseed: 2", "mine.yaml: .*duplicate key seed"),
        ("train.max_steps: 5", "mine.yaml: train.max_steps has a dot.*`train: {max_steps: ...}`"),
        ("data: {train.tag: a}", "mine.yaml: data.train.tag has a dot"),
        ("hydra.job.chdir: true", "mine.yaml: hydra.job.chdir has a dot"),
        ("defaults:\n- data: ???", "You must specify 'data'"),
        ("hydra: {searchpath: [.]}", "hydra.searchpath is not supported"),
        ("hydra: {sweeper: {max_batch_size: 2}}", "max_batch_size is not supported"),
        ("seed=1", "mine.yaml: it must hold lines of KEY: VALUE"),
        ("train: {max_steps: 1.5}", "mine.yaml: bad value for train.max_steps"),
        ("train: {max_step: 1}", "mine.yaml: unknown option 'train.max_step'; did you mean train.max_steps?"),
        ("max_steps: 1", "mine.yaml: unknown option 'max_steps'; did you mean train.max_steps?"),
        ("model: lstm", "mine.yaml: .*override /model: NAME"),
        ("recipe: gec", "mine.yaml: .*override /recipe: NAME"),
        ("out: ${sed}", "bad value for out: .*'sed' not found"),
        ("data: &a {train: *a}", "cannot read .*mine.yaml"),
        ("hydra: {job: {chdirr: true}}", "Hydra has no option hydra.job.chdirr"),
        ("hydra: {help: {header: Hello}}", "hydra.help is not supported"),
        ("hydra: {mode: MULTIRUN, sweeper: {_target_: a.Optuna}}", "hydra/sweeper must be basic"),
        (
            "defaults: [override /model: _transformer]\nmodel: {_target_: subclasses.NoCache}",
            "takes the place of a preset",
        ),
    ],
)
def test_an_error_in_a_file_is_named(text, message):
    with pytest.raises(nmt.UserError, match=message):
        from_file(text)


def test_a_users_preset_must_name_its_architecture():
    write("model/bare.yaml", "width: 64")
    assert "must begin with a preset" in error_of("train", "--config-dir", ".", "model=bare")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+max_steps=3"], "did you mean train.max_steps?"),
        (["~sed"], "'sed' does not exist"),
        (["~seed=2"], "The value of 'seed' is 1"),
        (["seed=range(0)", "-m"], "no jobs"),
        (["seed=interval(0,1)", "-m"], "only enumerate CHOICE and RANGE"),
        (["seed=1,-1", "-m"], "seed must be at least 0"),
        (["hydra.job.name=a,b", "-m"], "Hydra's configuration is not supported"),
        (["hydra/launcher=absent"], "unknown hydra/launcher 'absent'"),
        (["out=${out}"], "bad value for out"),
        (["out=a${b"], "bad value for out"),
        (["data.mix.a=b"], "data.mix.NAME.KEY"),
    ],
)
def test_an_error_in_an_override_is_named(arguments, message):
    assert message in error_of("train", *arguments)


@pytest.mark.parametrize("is_in_file", [False, True])
def test_what_a_recipe_cannot_give_a_custom_model_is_named(caplog, is_in_file):
    mine = "memory_model.MemoryModel"
    if is_in_file:
        config = from_file(f"defaults: [override /recipe: gec]\nmodel: {{_target_: {mine}, source_word_dropout: 0.2}}")
    else:
        config = composed("train", "recipe=gec", f"model._target_={mine}", "model.source_word_dropout=0.2")
    assert config == replace(nmt.TrainConfig.from_recipe("gec"), model=nmt.CustomConfig(mine, source_word_dropout=0.2))
    assert "model.copy=true model.target_word_dropout=0.05" in caplog.text and "source_word" not in caplog.text


def test_user_keys_has_only_the_options_that_the_user_set():
    write("model/mine.yaml", "defaults: [transformer_base]\nheads: 2")
    write("mine.yaml", "seed: 2\ntrain: {patience: 1}")
    (job,) = planned("train", "-cn", "mine", "recipe=gec", "model=mine", "model.dropout=0.1", "~seed")
    assert job.user_keys == {"recipe", "model", "model.heads", "model.dropout", "train.patience"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["out=r", "seed=1,2", "model.dropout=0.1"], ["r/seed=1", "r/seed=2"]),
        (["out=r", "seed=1,1,2"], ["r/seed=1", "r/seed=2"]),
        (["out=r", "optim=adam,sgd", "optim.lr=1e-3"], ["r/optim=adam", "r/optim=sgd"]),
        (["out=r/${seed}", "seed=range(3,5)"], ["r/3", "r/4"]),
        (["out=r/${hydra:job.num}", "init=null,a"], ["r/0", "r/1"]),
        (["out=a,'b,c', é 1"], ["a", "b,c", "é 1"]),
        (["out=r", "data.train.path=é 1,b"], ["r/data.train.path=é_1", "r/data.train.path=b"]),
        (["out=r", "data.train.tag='<a>','b, c'"], ["r/data.train.tag=_a_", "r/data.train.tag=b,_c"]),
        (["out=${seed}", "seed=1,2", "+n=choice(a)", "init=${n}"], ["1", "2"]),
        (
            ["out=${seed}", "seed=1,2", "optim=adam,sgd"],
            [f"{n}/seed={n},optim={o}" for n in "12" for o in ("adam", "sgd")],
        ),
    ],
)
def test_each_job_has_its_folder(arguments, expected):
    assert outs(*arguments) == expected


@pytest.mark.slow
@pytest.mark.parametrize("paths", ["a/b,a_b", "a,A", f"{'é' * 200}1,{'é' * 200}2"])
def test_jobs_whose_names_would_be_alike_or_too_long_still_get_folders(paths):
    folders = outs("out=r", f"data.train.path={paths}")
    assert len({folder.lower() for folder in folders}) == 2
    assert outs("out=r", f"data.train.path={','.join(paths.split(',')[::-1])}") == folders[::-1]
    for folder in folders:
        Path(folder).mkdir(parents=True)


@pytest.mark.slow
def test_no_two_jobs_share_an_output():
    Path("link").symlink_to("a")
    for swept in ("a,link", "a,a/b", "a,./a"):
        one, other = (Path(folder).resolve() for folder in outs(f"out={swept}"))
        assert not (one.is_relative_to(other) or other.is_relative_to(one))
    sweep = ["translate", "input=in", "beam=1,2", "-m"]
    assert "share output=hyp; put ${beam}" in error_of(*sweep, "output=hyp")
    assert "share stats=s" in error_of(*sweep, "output=hyp.${beam}", "stats=s")
    assert "standard input" in error_of(*sweep, "input=-") and "standard input" in error_of("score", "ref=a,b", "-m")
    assert [job.config.output for job in planned(*sweep, "output=hyp.${beam}")] == ["hyp.1", "hyp.2"]
    assert len(planned(*sweep)) == len(planned(*sweep, f"output={os.devnull}")) == 2
    assert [job.config.output for job in planned("embed", "output=v/x", "dim=1,2", "-m")] == ["v/dim=1/x", "v/dim=2/x"]


def test_all_jobs_have_one_time():
    assert len({Path(out).parent for out in outs("out=${now:%S%f}/${seed}", "seed=1,2,3")}) == 1


def test_a_hydra_block_sweeps_and_names_the_folders():
    write(
        "grid.yaml",
        """hydra:
  mode: MULTIRUN
  sweeper: {params: {model.dropout: '0.1,0.2'}}
  sweep: {dir: 'runs/${hydra.job.config_name}', subdir: '${hydra.job.override_dirname}'}
""",
    )
    names = [f"runs/grid/init={init},model.dropout={dropout}" for dropout in (0.1, 0.2) for init in "ab"]
    jobs = planned("train", "-cn", "grid", "init=a,b")
    assert [job.config.out for job in jobs] == [str(Path(name).resolve()) for name in names]
    assert names_in(".") == ["grid.yaml"]


@pytest.mark.parametrize("sweep", [[], ["lowercase=true,false", "-m"]])
def test_by_default_nothing_is_left_and_logging_is_untouched(run, scoring, sweep):
    before = list(logging.root.handlers), logging.root.level
    assert run("score", *scoring, *sweep).count("100.00") == 1 + bool(sweep)
    assert names_in(".") == ["hyp", "ref"] and (logging.root.handlers, logging.root.level) == before


def test_hydras_folders_chdir_and_callbacks_are_honored(run, scoring):
    write("elsewhere/hyp", "a b c d x\n")
    block = {"run": {"dir": "elsewhere"}, "job": {"chdir": True}}
    block["callbacks"] = {"save": {"_target_": "hydra.experimental.callbacks.PickleJobInfoCallback"}}
    write("mine.yaml", yaml.safe_dump({"hydra": block}))
    assert json.loads(run("score", "-cn", "mine", *scoring, "hyp=hyp", "format=json"))["score"] < 99
    assert {"config.yaml", "job_return.pickle"} < set(names_in("elsewhere/.hydra"))
    run("score", *scoring, "lowercase=true,false", "hydra.sweep.dir=all", "-m")
    assert yaml.safe_load(Path("all/1/.hydra/config.yaml").read_bytes())["lowercase"] is False


@pytest.mark.slow
@pytest.mark.parametrize("options", [["optim=adam"], ["model=lstm"], ["model._target_=a.B", "data.train.tag=${a}"]])
def test_the_config_in_hydras_folder_repeats_the_job(run, monkeypatch, options):
    ran = []
    monkeypatch.setattr("nmt.train.fit.fit_job", lambda config, *_: ran.append(config))
    run("train", "hydra.run.dir=job", *options)
    assert [composed("train", "--config-dir", "job/.hydra", "--config-name", "config")] == ran


@pytest.mark.slow
def test_a_launcher_can_compose_a_job_in_another_process():
    """As the joblib and submitit plugins do."""
    write("mine.yaml", "data: {train: {tag: no}}")
    plan = train.main.__self__.plan(["-cn", "mine", "seed=1,2", "-m"])
    code = """import pickle, sys; from hydra.core.singleton import Singleton
singletons, loader, master, overrides = pickle.load(sys.stdin.buffer)
Singleton._instances = singletons
print(loader.load_sweep_config(master, overrides).data.train.tag)"""
    sent = pickle.dumps((Singleton.get_state()["instances"], plan.loader, plan.master, plan.sweep[1]))
    assert subprocess.check_output([sys.executable, "-c", code], input=sent).strip() == b"no"


def test_a_job_that_fails_does_not_stop_the_others(run, scoring, capfd, caplog):
    with pytest.raises(SystemExit, match=r"^2$"):
        run("score", *scoring, "hyp=absent,hyp,gone", "-m")
    out, error = capfd.readouterr()
    assert out.count("100.00") == 1 and "Job hyp=absent failed" in caplog.text and "read gone" in caplog.text
    assert error.splitlines()[-1].startswith("nmt-score: error: cannot read absent")
