"""Pre- and post-processing around a function from text to text, which replaces the engine and the model."""

from dataclasses import replace

from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.glossary.matching import Glossary
from nmt.decode.pipeline import run_job
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.lines import translate_window
from nmt.decode.request import Candidate
from nmt.formats.model_folder import load_spec
from nmt.formats.usage import Usage
from nmt.io.glossary import glossary_from_mapping


class Scripted:
    def __init__(self, folder):
        self._spec = load_spec(folder)
        self._alphabet, self.sources = EnsembleSpec([self._spec]).alphabet, []

    def __call__(self, line, model=str, usage=None, glossary=None, **options):
        """The best hypothesis. `sources` then has all that the model read."""
        spec = EnsembleSpec([replace(self._spec, usage=Usage(**usage or {}), max_input_length=500)])
        vars(spec)["alphabet"] = self._alphabet  # too slow to build for each call
        frontend, self.sources = Frontend(spec, SearchConfig(**options)), []
        if glossary:
            frontend.use_glossary(Glossary(glossary_from_mapping(glossary), None))

        def search(segments):
            if segments and segments[0].pool_key.search == "forced":  # every edit is as likely as the next
                return [[Candidate(list(one.target), 0.0, [0.0] * (len(one.target) + 1))] for one in segments]
            if segments and segments[0].pool_key.search == "alignment":  # no attention, so position decides
                return [[Candidate([], 0.0)] for _ in segments]
            self.sources += (sources := spec.tokenizers.source.decode([one.source for one in segments]))
            return [[Candidate(ids, -1.0)] for ids in spec.tokenizers.target.encode(list(map(model, sources)))]

        return run_job(translate_window(frontend, [(line,)]), search)[0][0]
