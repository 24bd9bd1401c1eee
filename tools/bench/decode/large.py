"""Time a model of NLLB-600M's sizes in int8, in nmt and CTranslate2. It needs 3 GB of disk and 6 GB of memory.

The weights are random, so every output is held to the same length. The checkpoint has the published layout, with
pytorch_model.bin and tokenizer.json. Its 256,000 BPE pieces are XLM-R's 250,000 and some pairs of them. CTranslate2
converts it with its own converter, which is not timed, and is tuned as in `decode`. Each run is a process of its own.
"""

import shutil
import statistics
from argparse import Namespace
from functools import partial
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch

from tools.bench.decode.jobs import CASES, run_jobs, tuned
from tools.bench.measure import NTREX, REPEATS, flag, print_table, processor, read_stripped
from tools.bench.peers.decoding import Job

transformers: Any = import_module("transformers")  # hidden from mypy, which would check all of it

FLAGS = [
    flag("--source", NTREX / "news.en"),
    flag("--lines", 128, "the single-sentence cases take an eighth of them"),
    flag("--length", 32, "tokens in each output"),
    flag("--cases", ["beam", "greedy", "single"], choices=CASES),
    flag("--batch-sizes", [16, 32, 64, 128], "for CTranslate2 to try"),
    flag("--pieces", help="a SentencePiece model to take in place of XLM-R's", type=Path),
    flag("--vocabulary", 256_000),
    flag("--width", 1024),
    flag("--layers", 12),
    REPEATS,
]


def write_tokenizer(folder: Path, pieces: Path, size: int) -> int:
    """Returns the number of embeddings that it needs."""
    model = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(pieces.read_bytes())
    model.trainer_spec.model_type, known = model.trainer_spec.BPE, [one.piece for one in model.pieces[4:]]
    pairs = dict.fromkeys(first + second for first, second in pairwise(known) if "▁" not in second).keys() - {*known}
    for piece in islice(sorted(pairs), max(size - len(model.pieces), 0)):
        model.pieces.add(piece=piece, score=-30)
    (folder / "sentencepiece.bpe.model").write_bytes(model.SerializeToString())
    languages = import_module("transformers.models.nllb.tokenization_nllb").FAIRSEQ_LANGUAGE_CODES
    tokenizer = transformers.NllbTokenizer.from_pretrained(folder, extra_special_tokens=languages)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def write_checkpoint(folder: Path, args: Namespace) -> None:
    download = import_module("huggingface_hub").hf_hub_download
    pieces = args.pieces or Path(download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"))
    folder.mkdir()
    sizes = {"layers": args.layers, "ffn_dim": 4 * args.width, "attention_heads": max(args.width // 64, 1)}
    config = transformers.M2M100Config(
        vocab_size=write_tokenizer(folder, pieces, args.vocabulary),
        d_model=args.width,
        tokenizer_class="NllbTokenizer",
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.M2M100ForConditionalGeneration(config)
    config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, {config.vocab_size:,} embeddings")


def run(args: Namespace, work: Path) -> None:
    folder, converted, lines = work / "nllb", work / "converted", read_stripped(args.source)[: args.lines]
    transformers.logging.disable_progress_bar()
    write_checkpoint(folder, args)
    converter = import_module("ctranslate2").converters.TransformersConverter(str(folder))
    converter.convert(str(converted), quantization="int8")
    shutil.copy(folder / "sentencepiece.bpe.model", converted)
    print(processor())
    for case in (CASES[name] for name in args.cases):
        part = lines[: max(len(lines) // 8, 1)] if case.callers else lines
        print(f"\n{case.title}; {len(part)} lines; target tokens/s", flush=True)
        job = partial(Job, precision="int8", beam=case.beam, lines=part, callers=case.callers, prefix="")
        job = partial(job, cores=torch.get_num_threads(), languages=("eng_Latn", "deu_Latn"), length=args.length)
        jobs = {
            "nmt": job("nmt", str(folder)),
            "CTranslate2": tuned(job("CTranslate2", str(converted)), args.batch_sizes),
        }
        rates, runs = run_jobs(jobs, args.repeats)
        rows = (
            [
                name,
                f"{rates[name]:,.1f}",
                f"{rates[name] / rates['CTranslate2']:.2f}",
                f"{max(run.loading_megabytes for run in runs[name]):,.0f}",
                f"{max(run.peak_megabytes for run in runs[name]):,.0f}",
                f"{statistics.median(run.load_seconds for run in runs[name]):.1f}",
                "defaults" if one.system == "nmt" else f"{one.workers}, {one.batch_size}",
            ]
            for name, one in jobs.items()
        )
        header = ["system", "tokens/s", "to CTranslate2", "peak MB in loading", "peak MB", "load s", "workers, batch"]
        print_table(header, rows)
