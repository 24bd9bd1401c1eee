import gzip
import hashlib

import fetch_multi30k
import pytest
from demo_data import number


@pytest.mark.parametrize(
    ("value", "english", "german"),
    [
        (17, "seventeen", "siebzehn"),
        (31, "thirty-one", "einunddreißig"),
        (100, "one hundred", "einhundert"),
        (764, "seven hundred and sixty-four", "siebenhundertvierundsechzig"),
    ],
)
def test_the_demo_spells_numbers_rightly(value, english, german):
    assert number(value) == (english, german)


def test_fetching_unpacks_the_published_file_and_refuses_another(tmp_path, monkeypatch):
    monkeypatch.setitem(fetch_multi30k.SHA256, "val.en", hashlib.sha256(b"text\n").hexdigest())
    for name in ("val.en", "val.de"):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(b"text\n"))
    fetch_multi30k.fetch("val.en", tmp_path, tmp_path.as_uri())
    assert (tmp_path / "val.en").read_bytes() == b"text\n"
    with pytest.raises(SystemExit, match="checksum differs"):
        fetch_multi30k.fetch("val.de", tmp_path, tmp_path.as_uri())
    assert not (tmp_path / "val.de").exists()


def test_the_checksums_are_those_of_the_real_corpus(real_data):
    for name, checksum in fetch_multi30k.SHA256.items():
        assert hashlib.sha256((real_data / "multi30k" / name).read_bytes()).hexdigest() == checksum
