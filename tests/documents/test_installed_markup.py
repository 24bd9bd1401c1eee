"""The Markdown and HTML files that installed Python packages bring along, as a sample of what people write."""

import sysconfig
from pathlib import Path

import pytest
from markup_oracles import assert_survives_hostile_translation, github_html, translate

from nmt.documents.formats import html, markdown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "parse", "to_html"), [("md", markdown.parse, github_html), ("html", html.parse, str)]
)
def test_real_files_keep_their_structure(suffix, parse, to_html):
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob(f"*.{suffix}"))
    # The oracles do not read front matter or templates.
    texts = [path.read_bytes().decode("utf-8-sig", "replace") for path in paths if path.stat().st_size < 50_000]
    texts = [text for text in texts if not text.startswith("---") and "{%" not in text and "{{" not in text][:20]
    if not texts:
        pytest.skip(f"no installed package has a .{suffix} file")
    for text in texts:
        assert translate(parse, text, list) == text
        assert_survives_hostile_translation(parse, text, 0, to_html)
