"""Export a model to transformers and CTranslate2, and compare their BLEU and their outputs with nmt's, in fp32.

Each library is called as docs/exporting.md shows, with its own default search. nmt runs with raw=true, since an
export has no pre- and post-processing, and also with its defaults.
"""

from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu
from sentencepiece import SentencePieceProcessor

import nmt
from tools.bench.measure import MULTI30K, flag, print_table, processor, read_stripped
from tools.bench.quality.pretrained import load_theirs

_BATCH_SIZE, _MAX_TOKENS = 16, 200
FLAGS = [
    flag("model"),
    flag("--source", MULTI30K / "test_2016_flickr.en"),
    flag("--reference", MULTI30K / "test_2016_flickr.de"),
    flag("--prefix", "", "goes before each line"),
    flag("--beams", [1, 4]),
]


def in_transformers(folder: Path, lines: list[str], beam: int) -> list[str]:
    (model, tokenizer), texts = load_theirs(folder), []
    for start in range(0, len(lines), _BATCH_SIZE):
        inputs = tokenizer(lines[start : start + _BATCH_SIZE], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=beam, max_length=_MAX_TOKENS + 1)
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return texts


def in_ctranslate2(folder: Path, lines: list[str], beam: int, patience: float = 1) -> list[str]:
    def search(sources: list[list[str]]) -> list[list[str]]:
        translator = import_module("ctranslate2").Translator(str(folder))
        options = {"beam_size": beam, "max_batch_size": _BATCH_SIZE, "max_decoding_length": _MAX_TOKENS}
        return [one.hypotheses[0] for one in translator.translate_batch(sources, patience=patience, **options)]

    if (folder / "tokenizer.model").exists():
        pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
        return list(pieces.decode(search(pieces.encode(lines, out_type=str))))
    tokenizer: Any = import_module("transformers").AutoTokenizer.from_pretrained(folder)
    outputs = search(list(map(tokenizer.convert_ids_to_tokens, tokenizer(lines).input_ids)))
    return list(tokenizer.batch_decode(list(map(tokenizer.convert_tokens_to_ids, outputs)), skip_special_tokens=True))


def run(args: Namespace, work: Path) -> None:
    import_module("transformers").logging.disable_progress_bar()
    lines, references, rows = read_stripped(args.source), read_stripped(args.reference), []
    sources = [args.prefix + line for line in lines]
    peers = {"transformers": in_transformers, "ctranslate2": in_ctranslate2}
    folders = {name: nmt.export(args.model, work / name, format=name) for name in peers}
    with nmt.Translator.load(args.model, devices="cpu", precision="fp32") as translator:
        for beam in args.beams:
            options = {"beam": beam, "source_prefix": args.prefix, "max_output_length": _MAX_TOKENS}
            ours = translator.translate(lines, raw=True, **options)
            outputs = {"nmt, raw=true": ours, "nmt": translator.translate(lines, **options)}
            for name, translate in peers.items():
                outputs[name] = translate(folders[name], sources, beam)
            if beam > 1:  # by default, it may stop while the leading hypothesis goes on
                outputs["ctranslate2, patience=2"] = in_ctranslate2(folders["ctranslate2"], sources, beam, patience=2)
            for name, texts in outputs.items():
                same = sum(text.strip() == other for text, other in zip(texts, ours, strict=True))
                rows.append([beam, name, f"{corpus_bleu(texts, [references]).score:.2f}", f"{same} of {len(lines)}"])
    print(processor())
    print_table(["beam", "system", "BLEU", "lines as with raw=true"], rows)
