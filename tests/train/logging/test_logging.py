"""Validation samples, TensorBoard and the plot."""

import html
import json
import re
import sys

import pytest
from helpers import PAIRS, events, small_run, write_lines
from matplotlib.figure import Figure
from matplotlib.image import imread
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.summary.writer.record_writer import RecordWriter

import nmt
from nmt.train.logging import plot

ODD = "``` <b>bold</b> *a* [b](c) $\\frac$ می\u200cروم \x1b[2J\x9b\u202e " + "long " * 80 + "end"


@pytest.fixture
def no_plots():
    """Overrides conftest.py's fixture, so that plots are drawn."""


def short_run(short_corpus, tmp_path, sources=None, **loop):
    config = small_run(short_corpus, tmp_path / "run", **{"max_steps": 4, "valid_every": 2} | loop)
    sources = sources or [source for source, _ in PAIRS[:2]]
    config.data.valid.src = write_lines(tmp_path / "en", sources)
    config.data.valid.tgt = write_lines(tmp_path / "de", [f"Satz {row}" for row in range(len(sources))])
    return config


def test_samples_are_spread_fixed_and_what_the_model_gives(short_corpus, tmp_path, caplog):
    sources = ["", *(source for source, _ in PAIRS[:9])]
    folder = nmt.fit(short_run(short_corpus, tmp_path, sources))
    validations = events(folder, "valid")
    for event in validations:
        samples = [(sample["source"], sample["reference"]) for sample in event["samples"]]
        assert samples == [(sources[row], f"Satz {row}") for row in (2, 5, 8)]
    best = [event for event in validations if event["best"]][-1]
    outputs = nmt.Translator.load(folder, devices="cpu", precision="fp32").translate(sources, beam=1)
    assert [sample["output"] for sample in best["samples"]] == outputs[2::3]
    assert caplog.text.count("reference: Satz 5") == 2
    nmt.fit(short_run(short_corpus, tmp_path, sources, max_steps=5, valid_samples=0))
    assert "samples" not in events(folder)[-1]


def test_odd_text_stays_text(short_corpus, tmp_path, caplog):
    folder = nmt.fit(short_run(short_corpus, tmp_path, [ODD], max_steps=1, tensorboard=True))
    assert [sample["source"] for sample in events(folder)[-1]["samples"]] == [ODD]
    (line,) = [line for message in caplog.messages for line in message.split("\n") if "bold" in line]
    assert "می\u200cروم \\x1b[2J\\x9b\\u202e long" in line and line.endswith("...") and len(line) < 320
    (event,) = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors("samples/1/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert re.findall(r"<(\w+)", page) == ["pre", "code"]
    assert ODD[:35] in html.unescape(page) and "long end" in page


@pytest.mark.slow
def test_tensorboard_agrees_with_the_metrics_after_a_resume(short_corpus, tmp_path):
    folder = nmt.fit(short_run(short_corpus, tmp_path, max_steps=1))  # switched on later
    nmt.fit(short_run(short_corpus, tmp_path, tensorboard=True))
    running = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [scalar.step for scalar in running.Tensors("valid/bleu")] == [1, 2, 4]
    (folder / "checkpoints/step-4.safetensors").unlink()
    nmt.fit(short_run(short_corpus, tmp_path, max_steps=3, tensorboard=True))
    for reader in (running.Reload(), EventAccumulator(str(folder / "tensorboard")).Reload()):
        for tag, kind, name in [("train/loss", "log", "loss"), ("valid/loss", "valid", "valid_loss")]:
            expected = [(event["step"], pytest.approx(event[name])) for event in events(folder, kind)]
            assert [(one.step, one.tensor_proto.float_val[0]) for one in reader.Tensors(tag)] == expected
        assert [text.step for text in reader.Tensors("samples/2/text_summary")] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_survives_a_tensorboard_failure(short_corpus, tmp_path, monkeypatch, caplog):
    write = RecordWriter.write

    def fill_disk(self, data):
        if b"valid/" in data:
            raise OSError(28, "No space left on device")
        write(self, data)

    monkeypatch.setattr(RecordWriter, "write", fill_disk)
    assert events(nmt.fit(short_run(short_corpus, tmp_path, tensorboard=True)))[-1]["step"] == 4
    assert caplog.text.count("No space left") == 1


def test_a_missing_tensorboard_is_found_before_the_data_is_read(short_corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(nmt.UserError, match=r"pip install 'nmt\[tensorboard\]'"):
        nmt.fit(short_run(short_corpus, tmp_path, tensorboard=True))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_plot_shows_the_metrics_and_is_seldom_drawn(short_corpus, tmp_path, monkeypatch):
    save, figures = Figure.savefig, []
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    folder = nmt.fit(short_run(short_corpus, tmp_path, max_steps=1))
    assert not (folder / "progress.png").exists()
    nmt.fit(short_run(short_corpus, tmp_path, log_every=1))
    assert len(figures) == 1 and imread(folder / "progress.png").std() > 0
    drawn = [line.get_xydata().tolist() for panel in figures[0].axes for line in panel.lines]
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for name in ("loss", "valid_loss", "bleu", "target_tokens_per_second"):
        assert [[one["step"], one[name]] for one in records if name in one] in drawn
    before = (folder / "progress.png").read_bytes()
    monkeypatch.setattr(plot, "_REDRAW_SECONDS", 0)
    nmt.fit(short_run(short_corpus, tmp_path, max_steps=5, valid_metric="gleu"))
    assert len(figures) == 3 and (folder / "progress.png").read_bytes() != before


@pytest.mark.parametrize("trouble", ["no library", "a file of the user's"])
def test_a_run_survives_a_plot_failure(short_corpus, tmp_path, monkeypatch, caplog, trouble):
    monkeypatch.setattr(plot, "_REDRAW_SECONDS", 0)
    (path := tmp_path / "run/progress.png").parent.mkdir()
    if trouble == "no library":
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    else:
        path.write_text("mine")
    nmt.fit(short_run(short_corpus, tmp_path, log_every=1))
    assert caplog.text.count("Cannot draw") == 1 and "holds the best model" in caplog.text
    assert not path.exists() if trouble == "no library" else path.read_text() == "mine"
