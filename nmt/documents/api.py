"""The Python API for documents."""

from collections.abc import Iterator
from typing import Any

from nmt.decode.processing.hypotheses import Hypothesis
from nmt.documents.stream import DocumentStream, Source, line_option, split_target_lang
from nmt.errors import UserError
from nmt.text.languages import check_language


def translate_document(translator: Any, text: str, input_format: str, **options: Any) -> str:
    """Translate or correct a document, such as an HTML page, and keep all that is not text as it is.

    `translator` is a `Translator`, or any object with its method `search` or `translate`, which gets the `options`.
    """
    if not isinstance(text, str):
        raise UserError(f"pass the document's text as a string, not {type(text).__name__}")
    if name := line_option(options):
        raise UserError(f"{name} works on lines, not on documents; leave it out")
    check_language("target_lang", target_lang := options.get("target_lang"))
    language, search_lang = split_target_lang(translator, target_lang)
    if target_lang:
        options["target_lang"] = search_lang

    def search(stream: Iterator[str]) -> list[Hypothesis]:
        lines = list(stream)
        if hasattr(translator, "search"):
            best = [hypotheses[0] for hypotheses in translator.search(lines, **options)]
        else:
            best = [Hypothesis(output, 0.0, ()) for output in translator.translate(lines, **options)]
        if len(best) != len(lines):
            raise UserError(f"the translator must give one output for each line, and gave {len(best)} for {len(lines)}")
        return best

    stream = DocumentStream(search)
    (translation,) = stream.translate([Source("the document", text, input_format, language)])
    stream.log_warnings()
    return translation
