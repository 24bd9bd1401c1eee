"""An nmt-translate that is stopped and run again writes what an unbroken one does."""

import errno
import gzip
import json
import logging
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import file_jobs
import pytest
from file_jobs import WINDOW_LINES, after_saving
from helpers import PAIRS, small_run, without_checksums, write_lines
from pretrained import checkpoint
from processes import run_python

import nmt
from nmt.decode import translate_file as module
from nmt.decode import windows
from nmt.decode.config import TranslateConfig
from nmt.decode.files.inputs import Inputs
from nmt.decode.files.journal import Journal
from nmt.decode.loading import load_engine
from nmt.io.tensors import load_tensors, write_tensors
from nmt.options import path_option
from nmt.text.correction.tokenized import tokenize

SOURCES, TARGETS = zip(*PAIRS[1540:1590], strict=True)
SAVED = 2 * WINDOW_LINES
# For outputs with scores. This model's heads are too narrow for the attention kernel, so rounding depends on the batch.
UNBATCHED = {"batch_size": 1, "batch_tokens": 1}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(windows, "WINDOW_LINES", WINDOW_LINES)
    caplog.set_level(logging.INFO, "nmt")
    write_lines(Path("in"), SOURCES)
    write_lines(Path("targets"), TARGETS)
    write_lines(Path("prefixes"), [target.split()[0] for target in reversed(TARGETS)])
    write_lines(Path("in.tsv"), ["source\ttarget", *map("\t".join, zip(SOURCES, TARGETS, strict=True))])
    write_lines(Path("terms"), [f"{SOURCES[0].rstrip('.')}\tHut"])  # only a saved line has it
    Path("in.gz").write_bytes(gzip.compress(Path("in").read_bytes()))


@pytest.fixture
def config(trained):
    keys = {"devices": "cpu", "precision": "fp32"}
    return TranslateConfig(model=str(trained), input="in", output="out", stats="stats", **keys)


def interrupt(config, saves=2):
    def stop():
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_saving(patch, saves, stop)
        module.translate_file(config)


def translate(config, caplog):
    """Return all that the user gets, and the number of lines that were decoded."""
    decoded, format_window = [], module._FileTranslation._format
    caplog.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module._FileTranslation, "_format", lambda *a: decoded.extend(a[1]) or format_window(*a))
        module.translate_file(config)
    assert not list(Path().glob(".nmt-*"))
    warnings = [line for line in caplog.messages if line.startswith(("Some lines", "No source term"))]
    stats = json.loads(Path("stats").read_text()) | {"seconds": None}
    return (Path(config.output).read_bytes(), warnings, stats), len(decoded)


def assert_resumes(config, caplog):
    expected, total = translate(config, caplog)
    Path(config.output).write_text("earlier")
    interrupt(config)
    assert Path(config.output).read_text() == "earlier"
    assert translate(config, caplog) == (expected, total - SAVED)
    assert f"Resuming {config.output} after line {SAVED} of {total}." in caplog.messages
    return expected


def journal():
    (path,) = Path().glob(".nmt-resume-*/journal-*")
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"nbest": 2, "beam": 2, "max_output_length": 4, **UNBATCHED},
        {"format": "jsonl", "beam": 1, "max_output_length": 4, **UNBATCHED},
        {"format": "m2", "beam": 1},
        {"format": "diff", "beam": 1, "rounds": 2},
        {"sample": True, "temperature": 2.0, "max_output_length": 8},
        {"target": "targets", **UNBATCHED},
        {"input": "in.tsv", "target": "in.tsv", "format": "jsonl", **UNBATCHED},
        {"target_prefixes": "prefixes", "beam": 1},
        {"glossary": "terms", "beam": 2},
        {"input": "in.gz", "output": "out.gz", "beam": 1},
    ],
    ids=lambda options: "{}={}".format(*next(iter(options.items()))),
)
def test_each_kind_of_output_resumes(config, caplog, options):
    assert_resumes(replace(config, **options), caplog)


@pytest.mark.slow
def test_factors_resume(config, short_corpus, caplog):
    for name, path in (("train", short_corpus / "train.en"), ("valid", short_corpus / "valid.en"), ("in", Path("in"))):
        lines = path.read_text().splitlines()
        write_lines(Path(f"{name}.odd"), [" ".join(str(len(word) % 2) for word in line.split()) for line in lines])
    run = small_run(short_corpus, "factored", max_steps=1, valid_metric="loss")
    run.data.train.factors, run.data.valid.factors = "train.odd", "valid.odd"
    options = {"factors": "in.odd", "format": "jsonl", "beam": 1, "max_output_length": 3, **UNBATCHED}
    assert_resumes(replace(config, model=str(nmt.fit(run)), **options), caplog)


@pytest.mark.slow
def test_a_pretrained_model_resumes(config, caplog):
    assert_resumes(replace(config, model=str(checkpoint("marian")), beam=1, max_output_length=3), caplog)


@pytest.mark.slow
def test_a_corrector_keeps_the_style_that_the_saved_lines_had(config, trained_copy, caplog):
    without_checksums(path := trained_copy / "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenized": False}))
    unpunctuated = [source.rstrip(".?!") for source in SOURCES[SAVED:]]
    write_lines(Path("in"), [*(tokenize(source[:-1] + ".") for source in SOURCES[:SAVED]), *unpunctuated])
    config = replace(config, model="model", task="correct", keep=[], beam=1)
    output, *_ = assert_resumes(config, caplog)
    write_lines(Path("in"), unpunctuated)
    (alone, *_), _ = translate(config, caplog)
    assert not output.endswith(alone)


@pytest.mark.slow
def test_a_process_that_is_killed_three_times_writes_the_same(config, caplog):
    config = replace(config, sample=True, max_output_length=8)
    step = {"name": "out", "options": [vars(config)], "killed after": 1}
    for _ in range(3):
        assert run_python(file_jobs.__file__, json.dumps([step])).returncode == -signal.SIGKILL
        assert not Path("out").exists()
    resumed, decoded = translate(config, caplog)
    assert resumed == translate(config, caplog)[0] and decoded == len(SOURCES) - 3 * WINDOW_LINES


@pytest.fixture
def quick(config):
    return replace(config, beam=1, max_output_length=4)


@pytest.mark.parametrize(
    ("damage", "windows_kept"),
    [
        (lambda lines: [*lines[:-1], lines[-1][:-1]], 2),
        (lambda lines: [*lines[:-1], lines[-1][:30] + bytes(5000)], 2),
        (lambda lines: [*lines, bytes(5000)], 3),
        (lambda lines: [*lines[:2], lines[2][:40] + bytes(8) + lines[2][48:], lines[3]], 1),
        (lambda lines: [*lines[:2], lines[3]], 1),
        (lambda lines: [bytes(len(lines[0])), *lines[1:]], 0),
    ],
    ids=["torn", "torn and zeroed", "zeros after", "zeros inside", "gap", "header"],
)
def test_only_the_work_before_any_damage_is_reused(quick, caplog, damage, windows_kept):
    expected, total = translate(quick, caplog)
    interrupt(quick, 3)
    journal().write_bytes(b"".join(damage(journal().read_bytes().splitlines(True))))
    interrupt(quick, 1)  # what follows the damage must be readable
    assert translate(quick, caplog) == (expected, total - (windows_kept + 1) * WINDOW_LINES)


def test_a_full_disk_keeps_the_saved_work(quick, caplog, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected, total = translate(quick, caplog)
    with monkeypatch.context() as patch, pytest.raises(nmt.UserError, match="cannot write out: No space left"):
        after_saving(patch, 2, fail)
        module.translate_file(quick)
    assert translate(quick, caplog) == (expected, total - SAVED)


def edit_weights():
    tensors, _ = load_tensors(path := Path("model/model.safetensors"), "")
    write_tensors(path, {name: tensor * 1.01 for name, tensor in tensors.items()})


def edit_config():
    without_checksums(path := Path("model/config.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_input_length": 5}))


@dataclass(kw_only=True)
class LaterConfig(TranslateConfig):
    """With options that the code for resuming has never heard of."""

    level: int = 0
    lexicon: str | None = path_option(None, "")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"length_penalty": 0.5}, "length_penalty is 0.5 instead of 1.0"),
        ({"precision": "int8"}, 'precision is "int8" instead of "fp32"'),
        ({"level": 1}, "level is 1 instead of 0"),
        ({"glossary": None}, "the contents of glossary differ"),
        (lambda: write_lines(Path("in"), [SOURCES[1], *SOURCES[1:]]), "the contents of input differ"),
        (lambda: write_lines(Path("in"), SOURCES[:1]), "the contents of input differ"),
        (lambda: write_lines(Path("terms"), ["zebra\tHund"]), "the contents of glossary differ"),
        (lambda: Path("lexicon/words").write_text("new"), "the contents of lexicon differ"),
        (edit_weights, "the contents of model differ"),
        (edit_config, "the contents of model differ"),
    ],
)
def test_any_change_starts_afresh_and_is_named(quick, trained_copy, caplog, change, reason):
    write_lines(Path("terms"), ["zebra\tZebra"])
    Path("lexicon").mkdir()
    Path("lexicon/words").write_text("old")
    config = LaterConfig(**vars(quick) | {"model": "model", "glossary": "terms", "lexicon": "lexicon"})
    interrupt(config)
    if callable(change):
        change()
    else:
        config = replace(config, **change)
    _, decoded = translate(config, caplog)
    assert decoded == len(Path("in").read_text().splitlines())
    assert f"Starting out afresh, without the saved work: {reason}." in caplog.messages


def test_a_glossary_that_is_edited_while_the_model_loads_is_not_taken_for_the_new_one(quick, caplog, monkeypatch):
    def edit_and_load(*arguments):
        write_lines(Path("terms"), ["zebra\tHund"])
        return load_engine(*arguments)

    os.utime(write_lines(Path("terms"), ["zebra\tZebra"]), (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(module, "load_engine", edit_and_load)
        interrupt(config := replace(quick, glossary="terms"))
    assert translate(config, caplog)[1] == len(SOURCES)


def test_a_run_with_a_mistaken_option_leaves_the_saved_work(quick, caplog):
    interrupt(quick)
    interrupt(replace(quick, length_penalty=0.5))
    assert translate(quick, caplog)[1] == len(SOURCES) - SAVED and not list(Path().glob(".nmt-resume-*"))


def test_an_input_that_shrinks_during_the_run_gives_no_output(quick, monkeypatch):
    scan = Inputs.scan
    monkeypatch.setattr(Inputs, "scan", lambda self: (scan(self), write_lines(Path("in"), SOURCES[:3]))[0])
    with pytest.raises(nmt.UserError, match="has changed while it was translated"):
        module.translate_file(quick)
    assert not Path("out").exists()


def test_another_version_starts_afresh(quick, caplog, monkeypatch):
    interrupt(quick)
    monkeypatch.setattr("nmt.decode.files.fingerprint.__version__", "99")
    assert translate(quick, caplog)[1] == len(SOURCES) and "nmt's version is" in caplog.text


def test_moved_files_and_other_batches_still_resume(quick, trained_copy, caplog):
    interrupt(quick)
    (trained_copy / "nmt-train.log").write_text("more")
    moved = replace(quick, model="model", input="in.gz", batch_size=3, batch_tokens=99, devices=["cpu"])
    assert translate(moved, caplog)[1] == len(SOURCES) - SAVED


def test_the_seconds_of_earlier_runs_count(quick, caplog, monkeypatch):
    append = Journal.append
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", lambda self, result, _: append(self, result, 1000.0))
        interrupt(quick)
    translate(quick, caplog)
    assert json.loads(Path("stats").read_text())["seconds"] > 1000


def test_a_second_run_on_one_output_is_refused_and_harms_nothing(quick, caplog, monkeypatch):
    def second_run():
        with pytest.raises(nmt.UserError, match="another run is writing link") as error:
            module.translate_file(replace(quick, output="link", beam=2))
        errors.append(error)

    expected, errors = translate(quick, caplog), []
    Path("link").symlink_to("out")
    after_saving(monkeypatch, 2, second_run)
    assert translate(quick, caplog) == expected and errors


def test_a_piped_glossary_saves_nothing(quick, caplog, monkeypatch):
    pipe, end = os.pipe()
    os.write(end, b"zebra\tZebra\n")
    os.close(end)
    after_saving(monkeypatch, 1, pytest.fail)
    assert translate(replace(quick, glossary=f"/dev/fd/{pipe}"), caplog)[1] == len(SOURCES)
    os.close(pipe)


def test_an_error_after_resuming_names_its_line(quick, trained_copy):
    without_checksums(path := trained_copy / "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tags": ["<2de> "]}))
    write_lines(Path("in"), [*SOURCES[:40], "<2fr> A dog."])
    interrupt(config := replace(quick, model="model"))
    for _ in range(2):
        with pytest.raises(nmt.UserError, match=r"^line 41: "):
            module.translate_file(config)
