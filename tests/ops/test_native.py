"""Building the C++ kernels, finding them, and doing without them."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import UNSEEN

import nmt
from nmt.errors import UserError
from nmt.ops.cpu import native
from setup import FLAGS, INSTRUCTION_SETS

ROOT = Path(__file__).parents[2]
needs_kernels = pytest.mark.skipif(not (native.supported() and shutil.which("g++")), reason="needs g++ and AVX2")


@pytest.fixture(autouse=True)
def no_build_chosen(monkeypatch):
    monkeypatch.delenv(native.ENV_VAR, raising=False)
    native._best.cache_clear()
    yield
    native._best.cache_clear()


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=280)


@needs_kernels
def test_the_fastest_build_is_installed_and_chosen():
    assert INSTRUCTION_SETS.keys() == native.BUILDS.keys()
    builds_amx = subprocess.run(["g++", "-mamx-bf16", "-E", "-xc++", os.devnull], capture_output=True).returncode == 0
    assert native.kernels().name == next(name for name in native.supported() if builds_amx or name != "amx")


@needs_kernels
def test_amx_is_not_used_where_the_system_forbids_it(monkeypatch):
    features = {**torch.cpu.get_capabilities(), "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: False)
    found = native.kernels()
    assert found.name != "amx" and found.trains_in(torch.bfloat16) == found.has_bf16


@needs_kernels
@pytest.mark.parametrize(("choice", "expected"), [(" AVX2 ", "avx2"), ("None", None)])
def test_the_environment_can_choose(choice, expected, monkeypatch):
    monkeypatch.setenv(native.ENV_VAR, choice)
    assert getattr(native.kernels(), "name", None) == expected


@pytest.mark.parametrize(("choice", "message"), [("avx3", "avx3.*avx2"), ("avx_vnni", "cannot run it")])
def test_an_unavailable_build_is_rejected(choice, message, monkeypatch):
    monkeypatch.setenv(native.ENV_VAR, choice)
    monkeypatch.setattr(native, "supported", lambda: ["avx2"])
    with pytest.raises(UserError, match=message):
        native.kernels()


def test_a_stale_build_is_never_called(monkeypatch, caplog):
    monkeypatch.setattr(native, "_INTERFACE", 0)
    assert native.kernels() is None and native.kernels() is None
    assert caplog.text.count("without the faster C++ kernels") == 1


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("fault", ["empty", "text", "truncated", "another library", "a missing dependency"])
def test_a_library_that_cannot_be_loaded_costs_one_warning(fault, trained, translator, tmp_path, monkeypatch, caplog):
    intact = next(native.FOLDER.glob("avx2.*so")).read_bytes()
    (tmp_path / "avx2.so").write_bytes(
        {
            "empty": b"",
            "text": b"version https://git-lfs.github.com/spec/v1\n" * 9,
            "truncated": intact[: len(intact) // 2],
            "another library": intact.replace(b"update_beams", b"update_beans"),
            "a missing dependency": intact.replace(b"libgomp.so", b"libgone.so"),
        }[fault]
    )
    lines = [source for source, _ in UNSEEN[:3]]
    expected = translator.translate(lines)
    monkeypatch.setattr(native, "FOLDER", tmp_path)
    native._best.cache_clear()
    for _ in range(2):
        assert nmt.Translator.load(trained, devices="cpu", precision="fp32").translate(lines) == expected
    assert len(caplog.records) == 1 and "plain PyTorch" in caplog.text and "cannot be loaded" in caplog.text
    native._best.cache_clear()
    monkeypatch.setenv(native.ENV_VAR, "avx2")
    with pytest.raises(UserError, match="avx2 cannot be loaded"):
        native.kernels()


# A fake g++ 8, which writes its flags in place of code. Each link waits until all five builds have compiled.
OLD_COMPILER = """#!/bin/sh
for word; do
    case $word in *.o) object=$word;; esac
    [ "$last" = -o ] && output=$word
    last=$word
done
if [ "$output" = "$object" ]; then
    case "$*" in *-mavxvnni* | *-mamx*) echo >> "$0.done"; exit 1;; esac
    echo "$*" > "$output"
    echo >> "$0.done"
else
    while [ "$(wc -l < "$0.done")" -lt 5 ]; do sleep 0.05; done
    cp "$object" "$output"
fi
"""


def test_a_parallel_build_separates_the_instruction_sets_and_skips_unsupported_ones(tmp_path):
    (compiler := tmp_path / "g++").write_text(OLD_COMPILER)
    compiler.chmod(0o755)
    folders = ("--build-lib", tmp_path / "lib", "--build-temp", tmp_path / "temp")
    built = python("setup.py", "build_ext", "-j5", *folders, CC=str(compiler), CXX=str(compiler))
    assert built.returncode == 0, built.stderr
    found = {path.name.split(".")[0]: path.read_text().strip() for path in tmp_path.glob("lib/**/*.so")}
    assert found.keys() == {"avx2", "avx512", "avx512_vnni"}
    assert all(flags.endswith(f"{FLAGS} {INSTRUCTION_SETS[name]}".strip()) for name, flags in found.items())


@pytest.mark.slow
def test_without_a_compiler_it_installs_and_translates_and_says_so_once(trained, translator, tmp_path):
    for name in ("nmt", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)

    def package(kind, folder):
        code = f"from setuptools.build_meta import build_{kind} as build; build({str(tmp_path / kind)!r})"
        built = python("-c", code, cwd=folder, CC="no-such-compiler", CXX="no-such-compiler")
        assert built.returncode == 0, built.stderr
        return next((tmp_path / kind).iterdir())

    with tarfile.open(package("sdist", tmp_path)) as archive:
        assert {path.name for path in native.FOLDER.glob("*.h")} <= {Path(name).name for name in archive.getnames()}
    with zipfile.ZipFile(package("wheel", tmp_path)) as archive:
        archive.extractall(tmp_path / "installed")
    lines = [source for source, _ in UNSEEN[:5]]
    code = "import nmt, sys; t = nmt.Translator.load(sys.argv[1], devices='cpu', precision='fp32')\n"
    code += "for line in sys.argv[2:]: print(*t.translate([line]))"
    found = python("-c", code, trained, *lines, cwd=tmp_path / "installed")
    assert found.stdout.splitlines() == translator.translate(lines)
    assert found.stderr.count("without the faster C++ kernels") == 1


@pytest.mark.slow
@needs_kernels
def test_the_kernels_pass_their_tests_under_sanitizers(tmp_path):
    checks = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    names = {native.kernels().name, "avx2"}  # together they cover both vector widths
    for name in names:
        flags = [*FLAGS.split(), *INSTRUCTION_SETS[name].split(), *checks]
        subprocess.run(["g++", *flags, native.FOLDER / "kernels.cpp", "-o", tmp_path / f"{name}.so"], check=True)
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    environment = {"LD_PRELOAD": f"{runtime} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}

    overrun = "import ctypes as c, sys; row = c.create_string_buffer(4000); n = c.c_int64\n"
    overrun += "c.CDLL(sys.argv[1]).log_softmax(row, n(1), n(1001), n(1))"
    assert "heap-buffer-overflow" in python("-c", overrun, tmp_path / "avx2.so", **environment).stderr

    tests = ("tests/ops/test_kernels.py", "tests/ops/test_gradients.py")
    found = python(
        "-m", "pytest", "-qs", "-p", "no:cacheprovider", *tests, SANITIZED_KERNELS=str(tmp_path), **environment
    )
    assert found.returncode == 0 and "skipped" not in found.stdout, found.stdout + found.stderr
