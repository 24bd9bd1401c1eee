"""Ranks that nmt-train and nmt.fit start for themselves."""

import os
import signal

import pytest
from helpers import events, small_run_keys
from processes import assert_all_end, family, run_python, started, wait_for_event

SCRIPT = """
import logging, os, pathlib, sys, psutil, torch, nmt
from helpers import small_run
from memory_model import MemoryModel

class Mine(MemoryModel):
    def encode(self, source, mask):
        if self.training and torch.distributed.get_rank() == 1 and os.path.exists("run/checkpoints"):
            raise torch.OutOfMemoryError
        return super().encode(source, mask)

print("once")
logging.basicConfig(stream=sys.stdout, format="logged %(message)s")
torch.set_num_threads(5)
config = small_run(pathlib.Path(sys.argv[1]), "run", max_steps=9, save_every=1)
config.model, config.devices, config.data.batch_size = nmt.CustomConfig(Mine, width=16), 2, 1
try:
    nmt.fit(config)
except nmt.UserError as error:
    print(error)
print(len(psutil.Process().children()), "left")
nmt.Translator.load("run", devices=["cpu", "cpu"], allow_code=True).translate(["The baker"], max_output_length=2)
"""
pytestmark = pytest.mark.slow


def test_a_run_survives_a_killed_rank_a_killed_parent_and_ctrl_c(short_corpus, tmp_path):
    keys = [*small_run_keys(short_corpus, tmp_path), "devices=[cpu,cpu]", "train.log_every=1", "train.save_every=5"]
    with started("nmt-train", *keys) as process:
        wait_for_event(process, tmp_path, 7)
        ranks = family(process)
        ranks[1].kill()
        _, log = process.communicate(timeout=30)
    assert process.returncode == 2 and "Traceback" not in log and log.count("Tokenizing") == 1
    assert log.splitlines()[-1].startswith("nmt-train: error: rank 1 (cpu) was killed by SIGKILL")
    assert_all_end(ranks, 0)

    with started("nmt-train", *keys) as process:
        wait_for_event(process, tmp_path, events(tmp_path)[-1]["step"] + 3)
        ranks = family(process)
        process.kill()
        assert len(ranks) == 2
        assert_all_end(ranks)

    with started("nmt-train", *keys, start_new_session=True) as process:
        wait_for_event(process, tmp_path, events(tmp_path)[-1]["step"] + 3)
        ranks = family(process)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        _, log = process.communicate(timeout=30)
    assert process.returncode == 130 and "Traceback" not in log and log.count("Resuming") == 1
    assert_all_end(ranks, 0)
    steps = [event["step"] for event in events(tmp_path, "log")]
    assert steps == list(range(1, len(steps) + 1)) and f"Stopped and saved at step {len(steps)}." in log


def test_a_script_needs_no_guard_and_learns_why_a_rank_failed(short_corpus, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    result = run_python("mine.py", short_corpus, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("once") == 1 and "logged Training" in result.stdout
    assert "2 cpu rank(s) of 2 thread(s)" in result.stdout
    assert "rank 1 (cpu): a batch of" in result.stdout and "lower train.micro_batch_tokens" in result.stdout
    assert result.stdout.endswith("0 left\n")
