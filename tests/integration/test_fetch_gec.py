"""tools/fetch_gec.py, against a small mirror."""

import sys
from zipfile import ZipFile

import pytest

from tools import fetch_gec


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setattr(fetch_gec, "CWEB_TEST", 1)
    monkeypatch.setattr(fetch_gec, "CWEB_DEV", {"G": 1, "S": 0})
    files = dict.fromkeys(fetch_gec.PLAIN_FILES.values(), "test\ntrain\nlast\n")
    for split, names in fetch_gec.NEWS.items():
        files |= {f"{fetch_gec.WMT}/{name}.{side}": f"{split}\t{side}\r\n" for name in names for side in ("eng", "deu")}
    archives = {
        fetch_gec.SPEECHES: ("a/1945.txt", "THE TITLE\nWe meet today. It is a café.\n".encode("latin-1")),
        fetch_gec.TATOEBA: ("deu.txt", b"Hi.\tHallo.\nThis one has more than enough words in it.\tGut.\n"),
    }
    for name in (*files, *archives):
        (path := tmp_path / "mirror" / name).parent.mkdir(parents=True, exist_ok=True)
        if name in files:
            path.write_bytes(files[name].encode())
        else:
            with ZipFile(path, "w") as archive:
                archive.writestr(*archives[name])
                archive.writestr("README", "Not a sentence to train on.")
    flags = ["--corpora", str(tmp_path / "corpora"), "--source", (tmp_path / "mirror").as_uri()]
    monkeypatch.setattr(sys, "argv", ["fetch_gec.py", str(tmp_path / "gec"), *flags])
    return tmp_path / "mirror"


def test_it_writes_sentences_to_train_on_and_holds_out_the_rest(mirror, tmp_path):
    for _ in range(2):  # the second time needs no download
        fetch_gec.main()
        clean, real = ((tmp_path / "gec" / name).read_text().splitlines() for name in ("clean.txt", "real.src"))
        assert clean == ["train eng", "We meet today.", "It is a café.", "This one has more than enough words in it."]
        assert real == ["train"] * 4 + ["last"] * 2
        (mirror / fetch_gec.SPEECHES).unlink(missing_ok=True)


@pytest.mark.parametrize(("content", "cause"), [(None, "cannot download"), (b"<html>", "damaged archive")])
def test_a_failed_download_leaves_no_file(mirror, tmp_path, content, cause):
    (mirror / fetch_gec.SPEECHES).write_bytes(content) if content else (mirror / fetch_gec.SPEECHES).unlink()
    with pytest.raises(SystemExit, match=cause):
        fetch_gec.main()
    assert not (tmp_path / "corpora/english").exists()
