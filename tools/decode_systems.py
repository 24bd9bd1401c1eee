"""One run of one system for bench_decode.py, in a process of its own so that its load time and memory are its own.

It reads a job as JSON, and prints a result. Every system is timed from text to text.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

PREFIX = "translate English to German: "
MOST_TOKENS = 200  # in an output

Translate = Callable[[list[str]], list[tuple[str, int]]]  # each line's text, and its tokens with EOS


class Job(NamedTuple):
    system: str
    model: str  # a folder
    precision: str
    beam: int
    lines: list[str]
    one_by_one: bool
    cores: int
    workers: int = 1  # the peers' settings; nmt keeps its defaults
    batch_size: int = 32


def load_nmt(job: Job) -> Translate:
    import nmt

    translator = nmt.Translator.load(job.model, devices="cpu", precision=job.precision)

    def translate(lines: list[str]) -> list[tuple[str, int]]:
        found = translator.search(lines, beam=job.beam, source_prefix=PREFIX, max_output_length=MOST_TOKENS)
        return [(best.text, len(best.tokens) + 1) for best, *_ in found]

    return translate


def load_ctranslate2(job: Job) -> Translate:
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]  # only its converters use them
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(f"{job.model}/spiece.model")
    translator = import_module("ctranslate2").Translator(
        job.model,
        compute_type={"fp32": "float32"}.get(job.precision, job.precision),
        inter_threads=job.workers,
        intra_threads=job.cores // job.workers,
    )

    def translate(lines: list[str]) -> list[tuple[str, int]]:
        sources = [[*source, "</s>"] for source in pieces.encode([PREFIX + line for line in lines], out_type=str)]
        found = translator.translate_batch(
            sources, beam_size=job.beam, max_batch_size=job.batch_size, max_decoding_length=MOST_TOKENS
        )
        return [(pieces.decode(one.hypotheses[0]), len(one.hypotheses[0]) + 1) for one in found]

    return translate


def load_transformers(job: Job) -> Translate:
    transformers: Any = import_module("transformers")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.model)
    options = {"num_beams": job.beam, "max_new_tokens": MOST_TOKENS} | (
        {"early_stopping": True} if job.beam > 1 else {}
    )

    def translate(lines: list[str]) -> list[tuple[str, int]]:
        ordered, found = sorted(lines, key=lambda line: len(tokenizer.encode(line))), []
        for start in range(0, len(lines), job.batch_size):
            texts = [PREFIX + line for line in ordered[start : start + job.batch_size]]
            for ids in model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **options).tolist():
                tokens = [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id)  # the start token counts for EOS
                found.append((tokenizer.decode(ids, skip_special_tokens=True), tokens))
        by_line = dict(zip(ordered, found, strict=True))
        return [by_line[line] for line in lines]

    return translate


LOADERS = {"nmt": load_nmt, "CTranslate2": load_ctranslate2, "transformers": load_transformers}


def peak_megabytes() -> float:
    """Resident, with mapped files. `getrusage` would count the parent's peak too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    job, started = Job(**json.load(sys.stdin)), time.perf_counter()
    translate = LOADERS[job.system](job)
    load_seconds = time.perf_counter() - started
    translate(["This warms up."])
    started = time.perf_counter()
    found = [translate([line])[0] for line in job.lines] if job.one_by_one else translate(job.lines)
    times = {"seconds": time.perf_counter() - started, "load_seconds": load_seconds}
    texts, lengths = zip(*found, strict=True)
    print(json.dumps({"texts": texts, "lengths": lengths, "peak_megabytes": peak_megabytes(), **times}))


if __name__ == "__main__":
    main()
