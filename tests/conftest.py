import os
import shutil
import signal
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import PAIRS, small_run, write_lines
from hypothesis import settings

import nmt
from nmt.models import kv_cache, state
from nmt.ops.cpu import linear, native

SANITIZED = os.environ.get("SANITIZED_KERNELS")  # a folder of builds
BUILDS = sorted(path.stem for path in Path(SANITIZED).glob("*.so")) if SANITIZED else list(native.BUILDS)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
STARTUP = Path(__file__).parent / "support" / "startup"
# These files go first, so that no worker is left alone with one at the end. The second starts without `trained`.
LONGEST = ("two_nodes", "tools", "native", "triton", "configs", "workers", "releases", "local_ranks")


def pytest_addoption(parser):
    default = "cuda:0" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", default=default, help="for tests/gpu: cuda:N, or cpu")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the files by their numbers of tests
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    sys.path.append(str(STARTUP))  # from which ranks and scripts get their PYTHONPATH


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing one takes about as long as a tiny run."""
    monkeypatch.setattr("nmt.train.logging.plot.ProgressPlot.draw", lambda self: None)


@pytest.fixture
def always_drafts(monkeypatch):
    """Or else the scheduler gives more than a few sentences to greedy search, and no draft is tested."""
    monkeypatch.setattr("nmt.decode.engine.scheduler.Scheduler._with_faster_search", lambda _, segment, *__: segment)


@pytest.fixture(params=BUILDS)
def kernels(request, monkeypatch):
    """Each build of the C++ kernels that this processor runs."""
    if SANITIZED:
        monkeypatch.setattr(native, "FOLDER", Path(SANITIZED))
        for module in (linear, state, kv_cache):  # the sanitizer guards only the heap
            monkeypatch.setattr(module, "zero_pages", lambda shape, dtype, **_: torch.zeros(shape, dtype=dtype))
    if request.param not in native.supported() or not (found := native.installed(request.param)):
        pytest.skip(f"{request.param} is not built, or not for this processor")
    calls, call = [], native.Kernels.__call__
    monkeypatch.setattr(native.Kernels, "__call__", lambda *arguments: calls.append(call(*arguments)))
    with native.using(found):
        yield found
    assert calls, "the test never reached a kernel"


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a file exactly as given, and returns its path."""

    def save(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def write_corpus(folder, **parts):
    for name, pairs in parts.items():
        write_lines(folder / f"{name}.en", [source for source, _ in pairs])
        write_lines(folder / f"{name}.de", [target for _, target in pairs])
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """train.en, train.de, valid.en and valid.de, from the demo's generator."""
    return write_corpus(tmp_path_factory.mktemp("corpus"), train=PAIRS[:1500], valid=PAIRS[1500:1530])


@pytest.fixture(scope="session")
def short_corpus(tmp_path_factory):
    """The first few words of fewer pairs. It makes a run that need not learn to translate several times faster."""
    pairs = [[" ".join(text.split()[: 2 + row % 4]) for text in pair] for row, pair in enumerate(PAIRS[:408])]
    return write_corpus(tmp_path_factory.mktemp("short"), train=pairs[:400], valid=pairs[400:])


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory, request):
    """A model folder that has learnt something. Tests must not change it."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if hasattr(request.config, "workerinput") else own) / "trained"  # one for all xdist's workers
    config = small_run(corpus, folder, max_steps=400, valid_every=200)
    config.model = nmt.TransformerConfig(encoder_layers=1, decoder_layers=2, width=64, feed_forward=128, dropout=0)
    config.optim.lr = 0.006
    with FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            nmt.fit(config)
            done.touch()
    return folder


@pytest.fixture
def trained_copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "model"))


@pytest.fixture(scope="session")
def translator(trained):
    return nmt.Translator.load(trained, devices="cpu", precision="fp32")


@pytest.fixture(scope="session")
def real_data():
    if not Path(os.environ.get("NMT_DATA", "unset"), "multi30k").is_dir():
        pytest.skip("NMT_DATA does not name a folder of real corpora")
    return Path(os.environ["NMT_DATA"]).resolve()


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    """Returns what the command printed, or its one line of error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(name, *arguments, fails=False):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        main = import_module(f"nmt.cli.{name}").main
        if not fails:
            main()
            return capfd.readouterr().out
        with pytest.raises(SystemExit, match=r"^2$"):
            main()
        out, error = capfd.readouterr()
        assert not out and error.count("\n") == 1
        return error

    return run
