"""The text layer around a function from text to text, which stands for the engine and a model."""

from dataclasses import replace

from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.processing.frontend import Frontend, alphabet_of
from nmt.decode.processing.lines import Lines
from nmt.decode.request import Candidate
from nmt.formats.model_folder import load_spec
from nmt.formats.usage import Usage


class Scripted:
    def __init__(self, folder):
        self._spec = load_spec(folder)
        self._alphabet, self.sources = alphabet_of(EnsembleSpec([self._spec])), []

    def __call__(self, line, model=str, usage=None, **keys):
        """The best hypothesis. `sources` then has all that the model read."""
        spec = EnsembleSpec([replace(self._spec, usage=Usage(**usage or {}), max_input_length=500)])
        lines = Lines(Frontend(spec, SearchConfig(**keys), self._alphabet), [(line,)])
        self.sources = []
        while True:
            self.sources += (sources := spec.tokenizers.source.decode([one.source for one in lines.segments]))
            outputs = spec.tokenizers.target.encode(list(map(model, sources)))
            if not lines.receive([[Candidate(ids, -1.0)] for ids in outputs]):
                return lines.results()[0][0]
