"""Download Multi30k English-German (Elliott et al. 2016), which is for research and education."""

import argparse
import gzip
import hashlib
import sys
from pathlib import Path
from urllib.request import urlopen

COMMIT = "a3d2e0d26b56f3846f66a952536ffed4e401d05a"
SOURCE = f"https://raw.githubusercontent.com/multi30k/dataset/{COMMIT}/data/task1/raw"
SHA256 = {
    "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
    "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
    "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
    "test_2016_flickr.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
    "test_2016_flickr.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
}


def fetch(name: str, folder: Path, source: str) -> None:
    path, url = folder / name, f"{source}/{name}.gz"
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[name]:
        return
    try:
        with urlopen(url, timeout=60) as response:
            text = gzip.decompress(response.read())
    except (OSError, EOFError) as error:
        sys.exit(f"cannot download {url}: {error}")
    if hashlib.sha256(text).hexdigest() != SHA256[name]:
        sys.exit(f"{url} is not the published file: its checksum differs")
    path.write_bytes(text)
    print(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", default=SOURCE, help="the address of a mirror")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in SHA256:
        fetch(name, arguments.folder, arguments.source)


if __name__ == "__main__":
    main()
