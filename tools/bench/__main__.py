"""The command line. It imports only the chosen subcommand, so the list appears without waiting for torch."""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from nmt.errors import UserError, unknown

PROGRAM = "python -m tools.bench"
GROUPS = {  # subcommand: (module, summary)
    "Decoding": {
        "decode": ("decode.cpu", "t5-small on a CPU, against CTranslate2 and transformers"),
        "decode-large": ("decode.large", "a model of NLLB-600M's sizes on a CPU, against CTranslate2"),
        "decode-gpu": ("decode.gpu", "a Transformer on a GPU, against CTranslate2"),
        "host": ("decode.host", "how fast the host's CPU can feed a GPU"),
        "length": ("decode.length", "the time per token as outputs get longer"),
        "glossary": ("decode.glossary", "terms, BLEU and speed with a glossary, against none"),
        "speculative": ("decode.speculative", "draft=source, against greedy search"),
        "shortlist": ("decode.shortlist", "a shortlist, against the whole vocabulary"),
        "extension": ("decode.extension", "subclasses and search hooks, against their baseline"),
    },
    "Training": {
        "train": ("train.transformer", "a Transformer on a CPU or GPU, against eole"),
        "train-lstm": ("train.lstm", "an LSTM, against OpenNMT-py"),
        "loader": ("train.loader", "the data loader alone, with or without synthetic noise"),
        "embed": ("train.embed", "word vectors, against gensim and on two ranks"),
    },
    "Training and decoding": {
        "presets": ("system.presets", "the speed of each model preset"),
        "devices": ("system.devices", "several devices, against one"),
        "scale": ("system.scale", "start-up time and memory as the input grows"),
        "ablation": ("system.ablation", "what each of the LSTM's optimizations gains"),
    },
    "Quality": {
        "quality": ("quality.presets", "each preset's BLEU on Multi30k"),
        "equal-time": ("quality.equal_time", "BLEU against eole, after the same training time"),
        "recipe": ("quality.recipe", "the published Transformer-Tiny result"),
        "variants": ("quality.variants", "sets of training options, after the same training time"),
        "vectors": ("quality.vectors", "initializing a small model from word vectors"),
        "fine-tuning": ("quality.fine_tuning", "the gain in a new domain, and the loss in the old one"),
        "clean": ("quality.cleaning", "what nmt-clean keeps and catches, its speed, and the BLEU that it regains"),
        "student": ("quality.student", "a distilled student, against its teacher and against no teacher"),
        "copying": ("quality.copying", "how often a model copies placeholders and numbers"),
        "correct": ("quality.correction", "a corrector's GLEU, precision and false alarms"),
        "edit-types": ("quality.edit_types", "error types, against ERRANT's"),
        "text": ("quality.text", "pre- and post-processing, against raw=true"),
        "markup": ("quality.markup", "where inline tags land, and what they cost in BLEU and speed"),
        "documents": ("quality.documents", "whether real files keep their markup, and HTML's speed against plain text"),
        "export": ("quality.export", "exported models' outputs in transformers and CTranslate2"),
        "pretrained": ("quality.pretrained", "logits and outputs, against transformers"),
    },
}
MODULES = {name: f"tools.bench.{module}" for group in GROUPS.values() for name, (module, _) in group.items()}


def overview() -> str:
    lines = [f"usage: {PROGRAM} SUBCOMMAND [FLAGS]"]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<14}{summary}" for name, (_, summary) in group.items())]
    footer = "SUBCOMMAND --help gives its method and flags. Corpora are read from $NMT_DATA, or else from data/."
    return "\n".join([*lines, "", footer])


def parser_for(name: str) -> argparse.ArgumentParser:
    module, formatter = import_module(MODULES[name]), argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(f"{PROGRAM} {name}", description=module.__doc__, formatter_class=formatter)
    for flag, options in module.FLAGS:
        parser.add_argument(flag, **options)
    return parser


def main(argv: list[str]) -> None:
    name, *flags = argv or ["--help"]
    if name in ("-h", "--help"):
        print(overview())
        return
    try:
        if name not in MODULES:
            raise unknown("subcommand", name, MODULES)
        args = parser_for(name).parse_args(flags)
        with TemporaryDirectory() as work:
            import_module(MODULES[name]).run(args, Path(work))
    except UserError as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
