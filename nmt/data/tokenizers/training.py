"""Training lossless SentencePiece models: BPE with byte fallback and no normalization."""

import io
import re
from collections.abc import Sequence

from sentencepiece import SentencePieceTrainer

from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizers
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log

_MAX_SENTENCE_CHARACTERS = 1000  # SentencePiece skips sentences of more than 4,192 bytes


def train_tokenizers(
    sample: Sequence[Pair], size: int, joint: bool, tags: Sequence[str] = (), required: str = ""
) -> Tokenizers:
    """The `required` characters get pieces, however rare they are."""
    sources, targets = [pair[0] for pair in sample], [pair[1] for pair in sample]
    if joint:
        shared = _train(sources + targets, size, required, tags)
        return Tokenizers(shared, shared)
    return Tokenizers(_train(sources, size, required, tags), _train(targets, size, required))


def _train(sentences: list[str], size: int, required: str, tags: Sequence[str] = ()) -> SentencePieceTokenizer:
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(sentence[:_MAX_SENTENCE_CHARACTERS] for sentence in sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            required_chars=required,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            # Include the space symbol that starts a line, which would otherwise be a separate token.
            user_defined_symbols=[f" {tag}".replace(" ", "▁") for tag in tags],
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"{size} pieces cannot hold this corpus's characters; raise data.vocab_size above {needed[1]}"
            ) from None
        raise UserError(f"cannot train a vocabulary of data.vocab_size={size} on this corpus: {error}") from None
    tokenizer = SentencePieceTokenizer(model.getvalue())
    if tokenizer.vocabulary.size < size:
        log.info(f"The corpus fills only {tokenizer.vocabulary.size} of {size} pieces, so the vocabulary is smaller.")
    return tokenizer
