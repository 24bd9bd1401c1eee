"""Download Multi30k English-German (Elliott et al. 2016), which is for research and education."""

import argparse
import gzip
import hashlib
import sys
import zlib
from pathlib import Path
from urllib.request import urlopen

COMMIT = "a3d2e0d26b56f3846f66a952536ffed4e401d05a"
SOURCE = f"https://raw.githubusercontent.com/multi30k/dataset/{COMMIT}/data/task1"
UNREADABLE = (OSError, EOFError, zlib.error)
SHA256 = {
    "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
    "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
    "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
    "test_2016_flickr.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
    "test_2016_flickr.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
}
# The lower-cased, Moses-tokenized form that papers score. All checksums are of the unpacked text.
TOKENIZED_SHA256 = {
    "train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    "train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    "val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    "val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
    "test_2016_flickr.lc.norm.tok.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
    "test_2016_flickr.lc.norm.tok.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
}


def unpack(data: bytes, name: str) -> bytes:
    return gzip.decompress(data) if name.endswith(".gz") else data


def is_intact(path: Path, checksum: str) -> bool:
    try:
        return hashlib.sha256(unpack(path.read_bytes(), path.name)).hexdigest() == checksum
    except UNREADABLE:
        return False


def fetch(url: str, path: Path, checksum: str) -> None:
    """The URL and the file are each gzipped if their name ends in .gz."""
    if is_intact(path, checksum):
        return
    try:
        with urlopen(url, timeout=60) as response:
            text = unpack(response.read(), url)
    except UNREADABLE as error:
        sys.exit(f"cannot download {url}: {error}")
    if hashlib.sha256(text).hexdigest() != checksum:
        sys.exit(f"{url} is not the published file: its checksum differs")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)
    print(path)


def fetch_all(source: str, folder: Path) -> None:
    for name, checksum in SHA256.items():
        fetch(f"{source}/raw/{name}.gz", folder / name, checksum)
    for name, checksum in TOKENIZED_SHA256.items():
        fetch(f"{source}/tok/{name}", folder / "tok" / f"{name}.gz", checksum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", default=SOURCE, help="the address of a mirror of data/task1, with raw/ and tok/")
    arguments = parser.parse_args()
    fetch_all(arguments.source, arguments.folder)


if __name__ == "__main__":
    main()
