"""The reference of options, and --help."""

import sys
from pathlib import Path

import pytest
from processes import run_python

import nmt
from tools.key_reference import PAGE, commands, reference

LIGHT_PACKAGES = {"nmt", "tqdm", "yaml"}  # each of the others that nmt uses would take a good part of half a second


def test_the_reference_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8").splitlines() == reference().splitlines(), "run `make docs`"


@pytest.mark.parametrize(
    "row",
    [
        "| `train.label_smoothing` | `0.1` | number from 0 to below 1 |",
        "| `swivel.shard_size` | `4096` | integer from 1 to 16384 |",
        "| `model.cell` | `lstm` | `lstm`, `gru` |",
        "| `optim.adaptive_clip` | `true` | true or false |",
        "### `data.train.*`, `data.valid.*`, `data.mix.NAME.*`",
        "| `transformer_base` | `model.width=512` ",
        "| `gec` | `model=transformer_gec` `optim=adam` `data.vocab_size=1000` ",
    ],
)
def test_the_reference_gives_defaults_ranges_choices_presets_and_recipes(row):
    assert f"\n{row}" in reference()


@pytest.mark.parametrize("name", [command.name.removeprefix("nmt-") for command in commands()])
def test_help_imports_only_light_packages(name):
    code = f"""
import sys
at_start = set(sys.modules)
from nmt.cli.{name} import main
main()
print(*(module.partition(".")[0] for module in set(sys.modules) - at_start if module[0] != "_"), file=sys.stderr)
"""
    result = run_python("-c", code, "--help")
    assert result.stdout.startswith(f"Usage: nmt-{name}")
    assert set(result.stderr.split()) - sys.stdlib_module_names - {"cython_runtime"} <= LIGHT_PACKAGES


@pytest.mark.parametrize("name", [command.name.removeprefix("nmt-") for command in commands()])
def test_every_command_prints_the_version(run, name):
    assert run(name, "--version") == f"nmt-{name} {nmt.__version__}\n"


@pytest.mark.slow
def test_the_package_is_built_with_the_version_that_it_reports(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert run_python("setup.py", "--version").stdout.strip() == nmt.__version__
