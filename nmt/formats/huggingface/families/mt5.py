"""mT5: T5 1.1 with a multilingual vocabulary, and other defaults."""

from typing import Any

from nmt.formats.huggingface.families.t5 import T5Loader

_DEFAULTS = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}


class MT5Loader(T5Loader):
    name = "mT5"
    classes = ("MT5ForConditionalGeneration", "MT5Model", "T5ForConditionalGeneration")

    @classmethod
    def with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 marks every mT5 as tied, and scales none. Earlier versions scaled those that were tied."""
        is_scaled = fields.get("tie_word_embeddings") is True and str(fields.get("transformers_version"))[:2] == "4."
        return _DEFAULTS | fields | {"scale_decoder_outputs": is_scaled}
