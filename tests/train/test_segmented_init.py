"""`data.tokenizer=none` together with `init`."""

import shutil
from dataclasses import replace

import pytest
from helpers import events
from user_hooks import quick_run

import nmt


@pytest.mark.slow
def test_it_is_accepted_only_if_it_agrees_with_the_parent(short_corpus, trained, tmp_path):
    config = quick_run(short_corpus, trained, tmp_path / "parent", max_steps=1)
    config.data.tokenizer = "none"
    parent = nmt.fit(config)
    config = replace(config, out=str(tmp_path / "child"), init=str(trained), model=nmt.TrainConfig().model)
    with pytest.raises(nmt.UserError, match="init brings its own tokenizer"):
        nmt.fit(config)
    config.init = str(parent)
    nmt.fit(config)
    shutil.rmtree(parent)
    config.train.max_steps = 2
    assert [event["step"] for event in events(nmt.fit(config), "valid")] == [0, 1, 2]
