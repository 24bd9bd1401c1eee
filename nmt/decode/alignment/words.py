"""The caller's part of aligning: from the engine's attention between tokens to alignments between words."""

import codecs
from collections.abc import Sequence

from nmt.data.tokenizers.token_bytes import TokenBytes, token_bytes
from nmt.data.tokenizers.vocabulary import token_ids
from nmt.decode.processing.frontend import Frontend
from nmt.decode.request import Job, Segment
from nmt.errors import UserError
from nmt.text.word_alignment import TokenAttention


def read_attention(
    frontend: Frontend, pairs: Sequence[tuple[Segment, Sequence[int]]]
) -> Job[list[TokenAttention | None]]:
    """For each segment and its target ids, return their attention, or None if the model does not show it."""
    if not pairs:
        return []
    results = yield [segment.options.pair(segment.source, target, search="alignment") for segment, target in pairs]
    tokenizers, subwords = frontend.spec.tokenizers, frontend.spec.usage.subwords
    sources, targets = token_bytes(tokenizers.source, subwords), token_bytes(tokenizers.target, subwords)
    attentions: list[TokenAttention | None] = []
    for (segment, target), (result,) in zip(pairs, results, strict=True):
        if result.attention is not None:
            source = [token_ids(token) for token in segment.source[segment.options.source_prefix_length :]]
            attentions.append(TokenAttention(spell(source, sources), spell(target, targets), *result.attention))
        elif frontend.config.alignments and not frontend.corrects:
            raise UserError("alignments need nmt.CrossAttention over the source's tokens, and this model has none")
        else:
            attentions.append(None)
    return attentions


def spell(ids: Sequence[int], vocabulary: TokenBytes) -> list[str]:
    """A character that takes several tokens goes to the last."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    return [decoder.decode(vocabulary[token]) for token in ids]
