"""One timed run of one decoder, from text to text: it reads a `Job` as JSON on stdin, and prints a result.

It runs as a script in its own process, so that its load time and memory are its own. It imports nothing from tools/.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

PREFIX = "translate English to German: "
MAX_OUTPUT_TOKENS = 200

Translate = Callable[[list[str]], list[tuple[str, int]]]  # each line's text, and its number of tokens including EOS


class Job(NamedTuple):
    system: str
    model: str  # a folder
    precision: str
    beam: int
    lines: list[str]
    callers: int  # threads that each send one line at a time; 0 sends one list
    cores: int
    workers: int = 1  # the peers' settings; nmt keeps its defaults
    batch_size: int = 32
    device: str = "cpu"
    prefix: str = PREFIX
    warm_up: Sequence[str] = ("This warms up.",)
    languages: Sequence[str] = ()  # the source's and the target's token
    length: int = 0  # if set, every output has this many tokens, besides its language and EOS
    checkout: str | None = None  # another tree to import nmt from


def load_nmt(job: Job) -> Translate:
    import nmt

    translator = nmt.Translator.load(job.model, devices=job.device, precision=job.precision)
    options: dict[str, Any] = dict(zip(("source_lang", "target_lang"), job.languages, strict=False))
    options |= {"min_output_length": job.length, "max_output_length": job.length or MAX_OUTPUT_TOKENS}

    def translate(lines: list[str]) -> list[tuple[str, int]]:
        found = translator.search(lines, beam=job.beam, source_prefix=job.prefix, **options)
        return [(best.text, len(best.tokens) + 1) for best, *_ in found]

    return translate


def load_ctranslate2(job: Job) -> Translate:
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]  # only its converters use them
    from sentencepiece import SentencePieceProcessor

    tokenizer = SentencePieceProcessor(str(next(Path(job.model).glob("*.model"))))
    end = [] if json.loads(Path(job.model, "config.json").read_bytes())["add_source_eos"] else ["</s>"]
    start, prefix = job.languages[:1], list(job.languages[1:])
    limits = {"max_decoding_length": (job.length or MAX_OUTPUT_TOKENS) + len(prefix)}
    limits |= {"min_decoding_length": job.length + len(prefix)} if job.length else {}
    translator = import_module("ctranslate2").Translator(
        job.model,
        device=job.device.partition(":")[0],
        device_index=int(job.device.partition(":")[2] or 0),
        compute_type={"fp32": "float32"}.get(job.precision, job.precision),
        inter_threads=job.workers,
        intra_threads=max(job.cores // job.workers, 1),
    )

    def translate(lines: list[str]) -> list[tuple[str, int]]:
        threads = -1 if len(lines) > 1 else 1
        encoded = tokenizer.encode([job.prefix + line for line in lines], out_type=str, num_threads=threads)
        sources = [[*start, *source, *end] for source in encoded]
        found = translator.translate_batch(
            sources,
            [prefix] * len(lines) if prefix else None,
            beam_size=job.beam,
            max_batch_size=job.batch_size,
            **limits,
        )
        outputs = [one.hypotheses[0] for one in found]
        return [
            (text, len(one) + 1)
            for text, one in zip(tokenizer.decode(outputs, num_threads=threads), outputs, strict=True)
        ]

    return translate


def load_transformers(job: Job) -> Translate:
    transformers: Any = import_module("transformers")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.model)
    options = {"num_beams": job.beam, "max_new_tokens": MAX_OUTPUT_TOKENS} | (
        {"early_stopping": True} if job.beam > 1 else {}
    )

    def translate(lines: list[str]) -> list[tuple[str, int]]:
        ordered, found = sorted(lines, key=lambda line: len(tokenizer.encode(line))), []
        for start in range(0, len(lines), job.batch_size):
            texts = [job.prefix + line for line in ordered[start : start + job.batch_size]]
            for ids in model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **options).tolist():
                tokens = [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id)  # the start token counts for EOS
                found.append((tokenizer.decode(ids, skip_special_tokens=True), tokens))
        by_line = dict(zip(ordered, found, strict=True))
        return [by_line[line] for line in lines]

    return translate


LOADERS = {"nmt": load_nmt, "CTranslate2": load_ctranslate2, "transformers": load_transformers}


def send(translate: Translate, lines: list[str], callers: int) -> list[tuple[str, int]]:
    if callers < 2:
        return [translate([line])[0] for line in lines] if callers else translate(lines)
    with ThreadPoolExecutor(callers) as threads:
        return list(threads.map(lambda line: translate([line])[0], lines))


def peak_megabytes() -> float:
    """Resident, with mapped files. `getrusage` would count the parent's peak too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    job, started = Job(**json.load(sys.stdin)), time.perf_counter()
    translate = LOADERS[job.system](job)
    loading = {"load_seconds": time.perf_counter() - started, "loading_megabytes": peak_megabytes()}
    send(translate, list(job.warm_up), job.callers)
    started = time.perf_counter()
    found = send(translate, job.lines, job.callers)
    times = {"seconds": time.perf_counter() - started, **loading}
    texts, lengths = zip(*found, strict=True)
    print(json.dumps({"texts": texts, "lengths": lengths, "peak_megabytes": peak_megabytes(), **times}))


if __name__ == "__main__":
    main()
