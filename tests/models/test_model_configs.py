"""The configs and the models that they build."""

import subprocess
import sys

import pytest
from helpers import vocabulary

from nmt.models.build import build_model
from nmt.models.config import BUILT_IN


def test_configs_and_presets_load_without_torch():
    script = """
import sys
import nmt
from nmt.models.config import load_preset, preset_names

configs = [*map(load_preset, preset_names()), nmt.CustomConfig("my_model.MyModel", slots=4)]
assert all(config.options() for config in configs) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("architecture", BUILT_IN)
def test_every_built_in_config_builds_its_model(architecture):
    config = BUILT_IN[architecture](width=8)
    assert architecture in type(build_model(config, vocabulary(9), vocabulary(9), True)).__name__.lower()
