"""Download public English corpora, and write the training and test files of recipe=gec_t5.

Correct text: WMT's news test sets (for research), the State of the Union addresses (public domain, from NLTK) and
Tatoeba (CC BY 2.0). Real errors: CWEB (Flachs et al., 2020) and JFLEG (Napoles et al., 2017), both CC BY-NC-SA 4.0.
NTREX (Federmann et al., 2022; CC BY-SA 4.0) is for testing only.
"""

import argparse
import gzip
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

from nmt.io.files import write_bytes
from nmt.io.lines import read_lines
from nmt.text.sentences import split_sentences

SOURCE = "https://raw.githubusercontent.com"
WMT = "Helsinki-NLP/OPUS-MT-testsets/ac0f19c0be3cb4e0d9450fcb2d7a9847c4bdd180/testsets/eng-deu"
CWEB = "SimonHFL/CWEB/08d1da0ff2b78885b1f060b4fa11460a98eb9218/data"
SPEECHES = "nltk/nltk_data/gh-pages/packages/corpora/state_union.zip"
TATOEBA = "jhamburg/dats6450_nlp/83156f25185f60cf9da6ff347e4b2c09a4cfab86/deu-eng.zip"  # manythings.org's export
NEWS = {
    "train": [
        "news-test2008",
        "newssyscomb2009",
        *(f"newstest{year}" for year in range(2009, 2014)),
        "newstest2014-deen",
        *(f"newstest{year}-ende" for year in range(2015, 2018)),
    ],
    "dev": ["newstest2018-ende"],
}
PLAIN_FILES = {
    "ntrex/news.en": "MicrosoftTranslator/NTREX/main/NTREX-128/newstest2019-src.eng.txt",
    **{
        f"jfleg/{split}.{suffix}": f"keisks/jfleg/master/{split}/{split}.{suffix}"
        for split in ("dev", "test")
        for suffix in ("src", "ref0", "ref1", "ref2", "ref3")
    },
    **{f"cweb/{part}.dev.m2.gz": f"{CWEB}/m2/CWEB-{part}.dev.m2" for part in "GS"},
    **{
        f"cweb/{part}.dev.{ours}.gz": f"{CWEB}/raw/CWEB-{part}.dev.{theirs}"
        for part in "GS"
        for ours, theirs in (("src", "source"), ("ref0", "ann1"), ("ref1", "ann2"))
    },
}
# Each of CWEB's two parts starts with its test sentences, and ends with its dev sentences. The rest is for training.
CWEB_TEST, CWEB_DEV = 1200, {"G": 750, "S": 0}
_MIN_TATOEBA_WORDS = 8

Download = Callable[[str], bytes]


def download_missing(corpora: Path, download: Download) -> None:
    def news(split: str) -> bytes:
        sides = ([download(f"{WMT}/{name}.{language}") for name in NEWS[split]] for language in ("eng", "deu"))
        english, german = ([line for file in side for line in file.replace(b"\t", b" ").splitlines()] for side in sides)
        return b"".join(b"%s\t%s\n" % pair for pair in zip(english, german, strict=True))

    def unzip(path: str, is_text: Callable[[str], bool], encoding: str) -> bytes:
        archive = ZipFile(io.BytesIO(download(path)))
        return "\n".join(archive.read(name).decode(encoding) for name in filter(is_text, archive.namelist())).encode()

    makers: dict[str, Callable[[], bytes]] = {
        "wmt-news/train.tsv.gz": lambda: news("train"),
        "wmt-news/dev.tsv.gz": lambda: news("dev"),
        "english/state_union.txt.gz": lambda: unzip(SPEECHES, lambda name: name.endswith(".txt"), "latin-1"),
        "tatoeba/en-de.train.tsv.gz": lambda: unzip(TATOEBA, lambda name: name.endswith("deu.txt"), "utf-8"),
    }
    for name in (*makers, *PLAIN_FILES):
        if not (path := corpora / name).exists():
            text = makers[name]() if name in makers else download(PLAIN_FILES[name])
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)
            print(path)


def first_column(path: Path) -> list[str]:
    return [line.split("\t")[0].strip() for line in read_lines(str(path))]


def correct_sentences(corpora: Path) -> Iterable[str]:
    speeches = read_lines(str(corpora / "english/state_union.txt.gz"))
    tatoeba = first_column(corpora / "tatoeba/en-de.train.tsv.gz")
    sentences = [
        *first_column(corpora / "wmt-news/train.tsv.gz"),
        *(one for line in speeches for one in split_sentences(line) if one[0].isupper() and not one.isupper()),
        *(one for one in tatoeba if len(one.split()) >= _MIN_TATOEBA_WORDS),
    ]
    return dict.fromkeys(filter(None, sentences))


def real_pairs(corpora: Path) -> Iterator[tuple[str, str]]:
    for part, dev in CWEB_DEV.items():
        sides = (read_lines(str(corpora / f"cweb/{part}.dev.{side}.gz")) for side in ("src", "ref0", "ref1"))
        rows = list(zip(*sides, strict=True))
        for source, *references in rows[CWEB_TEST : len(rows) - dev]:
            yield from ((source, reference) for reference in references)


def write_training_files(corpora: Path, folder: Path) -> None:
    sources, targets = zip(*real_pairs(corpora), strict=True)
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in (("clean.txt", correct_sentences(corpora)), ("real.src", sources), ("real.tgt", targets)):
        write_bytes(folder / name, "".join(f"{line}\n" for line in lines).encode())
        print(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for clean.txt, real.src and real.tgt")
    corpora = os.environ.get("NMT_DATA", "data")
    parser.add_argument(
        "--corpora", type=Path, default=corpora, help="keeps the downloads (default: $NMT_DATA, or data)"
    )
    parser.add_argument("--source", default=SOURCE, help="the address of a mirror of GitHub's raw files")
    arguments = parser.parse_args()

    def download(path: str) -> bytes:
        try:
            with urlopen(f"{arguments.source}/{path}", timeout=60) as response:
                return response.read()
        except OSError as error:
            sys.exit(f"cannot download {arguments.source}/{path}: {error}")

    try:
        download_missing(arguments.corpora, download)
    except BadZipFile as error:
        sys.exit(f"{arguments.source} sent a damaged archive: {error}")
    write_training_files(arguments.corpora, arguments.folder)


if __name__ == "__main__":
    main()
