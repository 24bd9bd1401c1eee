"""Two torchrun launches share one input. Starting them is slow, so one pair makes all the runs that the tests read."""

import json
import shutil
from types import SimpleNamespace

import file_jobs
import pytest
from file_jobs import WINDOW_LINES
from helpers import PAIRS, without_checksums, write_lines
from processes import two_nodes

from nmt.decode import windows
from nmt.decode.config import TranslateConfig
from nmt.decode.translate_file import translate_file

SOURCES = [source for source, _ in PAIRS[:200]]
pytestmark = pytest.mark.slow


def plan_steps(trained, folder):
    common = {"model": str(trained), "input": write_lines(folder / "in", SOURCES), "devices": "cpu"}
    common |= {"precision": "fp32", "sample": True, "max_output_length": 6}
    edited = without_checksums(shutil.copytree(trained, folder / "model") / "config.json")
    edited.write_text(json.dumps(json.loads(edited.read_text()) | {"max_input_length": 5}))

    def step(name, both=(), second=(), **faults):
        first = common | {"output": name} | dict(both)
        return {"name": name, "options": [first, first | dict(second)], **faults}

    moved = {"input": write_lines(folder / "moved", SOURCES), "output": "absent/out", "stats": "absent/stats"}
    return [
        step("shared", {"stats": "stats"}, moved, turns=None),
        step("other input", second={"input": write_lines(folder / "other", SOURCES[::-1])}),
        step("other model", second={"model": str(edited.parent)}),
        step("other seed", second={"seed": 2}),
        step("no model", second={"model": str(folder / "absent")}),
        step("no input", second={"input": "absent"}),
        step("piped", {"input": "-"}),
        step("printed", {"output": "-"}),
        step("failed", turns="fail"),
        step("resumed", {"output": "failed"}),
        {"name": "training"},
        step("after training"),
        step("killed", turns="kill", silence=5),
    ]


@pytest.fixture(scope="module")
def nodes(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    steps = plan_steps(trained, folder)
    with two_nodes(folder, file_jobs.__file__, json.dumps(steps)) as launches:
        for node in launches:
            node.wait(200)

    def translate_alone(output):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(windows, "WINDOW_LINES", WINDOW_LINES)
            files = {"output": str(folder / output), "stats": str(folder / f"{output} stats")}
            translate_file(TranslateConfig(**steps[0]["options"][0] | files))
        return (folder / output).read_text()

    def seen(name, key, ranks=(0, 1)):
        return [json.loads((folder / f"{name}.{rank}.json").read_text())[key] for rank in ranks]

    def read(name):
        return (folder / name).read_text()

    return SimpleNamespace(folder=folder, seen=seen, read=read, alone=translate_alone, expected=translate_alone("one"))


def test_two_nodes_write_what_one_process_does(nodes):
    assert nodes.read("shared") == nodes.expected
    ours, theirs = (json.loads(nodes.read(name)) | {"seconds": 0} for name in ("stats", "one stats"))
    assert ours == theirs
    first, second = nodes.seen("shared", "taken")
    assert len(second) >= 3 and sorted(first + second) == list(range(1, len(SOURCES), WINDOW_LINES))
    assert ["Some lines have warnings" in nodes.read(f"stderr {rank}") for rank in range(2)] == [True, False]


def test_only_the_first_rank_prints(nodes):
    assert [nodes.read(f"stdout {rank}") for rank in range(2)] == [nodes.expected, ""]


def test_every_rank_returns_to_a_complete_output_and_can_then_train(nodes):
    assert nodes.seen("shared", "has output") == [True, True]
    assert nodes.seen("resumed", "group") == [False, False]
    assert nodes.seen("training", "total") == [3, 3]
    assert nodes.read("after training") == nodes.expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("other input", "rank 1 does not match rank 0: the contents of input differ"),
        ("other model", "rank 1 does not match rank 0: the contents of model differ"),
        ("other seed", "rank 1 does not match rank 0: seed is 2 instead of 1"),
        ("no model", "absent is not a model folder"),
        ("no input", "cannot read absent"),
        ("piped", "cannot be a pipe"),
        ("failed", "the GPU is on fire"),
    ],
)
def test_a_failure_is_reported_on_both_nodes_and_writes_nothing(nodes, name, cause):
    assert all(cause in error for error in nodes.seen(name, "error"))
    assert not nodes.seen(name, "has output")[0]


def test_a_failed_job_resumes_on_two_nodes(nodes):
    assert nodes.read("failed") == nodes.expected and "Resuming failed after line" in nodes.read("stderr 0")


def test_a_dead_node_ends_the_other_and_the_job_resumes_alone(nodes, caplog):
    assert "rank 1 has died" in nodes.seen("killed", "error", [0])[0]
    assert nodes.alone("killed") == nodes.expected and "Resuming" in caplog.text
    assert not list(nodes.folder.glob(".nmt-*"))
