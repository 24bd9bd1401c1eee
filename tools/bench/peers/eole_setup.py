"""Installing eole, and configuring its Transformer to match nmt's and to run as fast as it can."""

import site
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from nmt.parallel.devices import choose_dtype
from tools.bench.measure import run_command

PRECISIONS: dict[str, dict[str, Any]] = {
    "bf16 amp": {"compute_dtype": "bf16", "use_amp": True},
    "pure bf16": {"compute_dtype": "bf16", "use_amp": False},
    "fp32": {"compute_dtype": "fp32"},
}
GPU_OPTIONS = {"world_size": 1, "gpu_ranks": [0], "num_workers": 2, "prefetch_factor": 400}
_CPU = torch.device("cpu")
# They pin other versions of torch, so they are installed with --no-deps, and their imports separately.
_PEERS = ("eole==0.6.4", "OpenNMT-py==3.5.1")
_IMPORTED = (
    "aiohttp configargparse datasets fastapi fasttext-wheel pandas pyahocorasick pydantic pyonmttok rich six spacy "
    "subword-nmt tensorboard tokenizers torch-optimi uvicorn waitress"
)


def installed_eole(folder: Path = Path("runs/peers")) -> Path:
    """The eole command. Its venv is made on first use, and sees this one's packages, so both use the same torch."""
    if not (command := folder.absolute() / "bin/eole").exists():
        print(f"Installing {' and '.join(_PEERS)} in {folder}.", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "nmt.pth").write_text("\n".join(site.getsitepackages()))
        pip: list[str | Path] = [folder / "bin/python", "-m", "pip", "install"]
        run_command([*pip, f"torch=={version('torch')}", *_IMPORTED.split()])
        run_command([*pip, "--no-deps", *_PEERS])
    return command


def precisions(asked: str = "auto", device: torch.device = _CPU) -> list[str]:
    """The precisions to try: bf16 only if the device has it in hardware, and then no fp32 on a GPU."""
    if choose_dtype(asked, [device]) != torch.bfloat16:
        return ["fp32"]
    return [name for name in PRECISIONS if device.type == "cpu" or name != "fp32"]


def training_command(
    eole: Path, work: Path, sizes: dict[str, Any], training: dict[str, Any], report_every: int, seed: int
) -> list[str | Path]:
    """A command to run in `work`, which has the encoded corpus. `sizes` has nmt's options, and `training` eole's."""
    config = {
        "data": {"corpus": {"path_src": "pieces.src", "path_tgt": "pieces.tgt"}},
        "src_vocab": "vocab.txt",
        "share_vocab": True,
        "src_vocab_size": 1_000_000,  # only a limit
        "vocab_size_multiple": 1,
        "report_every": report_every,
        "seed": seed,
        "training": {
            "save_checkpoint_steps": 10 * training["train_steps"],
            "batch_type": "tokens",
            "bucket_size": 32_768,
            "num_workers": 0,
            "optim": "adam",
            "adam_beta2": 0.98,
            "max_grad_norm": 1,
            "normalization": "tokens",
            "label_smoothing": 0.1,
            "param_init_method": "xavier_uniform",
            "self_attn_backend": "pytorch",
            "log_attention_entropy": False,
            **training,
        },
        "model": {
            "architecture": "transformer",
            "layers": sizes["encoder_layers"],
            "hidden_size": sizes["width"],
            "transformer_ff": sizes["feed_forward"],
            "heads": sizes["heads"],
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "generator_bias": False,
            "embeddings": {"word_vec_size": sizes["width"], "position_encoding_type": "SinusoidalInterleaved"},
        },
    }
    (work / "eole.yaml").write_text(yaml.safe_dump(config))
    return [eole.absolute(), "train", "-config", "eole.yaml"]
