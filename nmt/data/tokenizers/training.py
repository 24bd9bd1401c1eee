"""Training lossless SentencePiece models (BPE with byte fallback and no normalization), and pieces to add to one."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, combinations
from typing import Any

from sentencepiece import SentencePieceTrainer

from nmt.data.tokenizers.coverage import find_uncovered
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizers
from nmt.errors import UserError
from nmt.io.pairs import Pair
from nmt.log import log

_MAX_SENTENCE_CHARACTERS = 1000  # SentencePiece skips sentences of more than 4,192 bytes
_RESERVED_PIECES = 4 + 256  # special tokens and bytes
_MIN_SUBWORD_COUNT = 5  # the embedding of a rarer one would hardly be trained
# Punctuation and signs that many languages share. Pieces for them would change how the parent's text is tokenized.
_SHARED_SIGN = re.compile("[\0-\xff\u2000-\u2bff]")


def train_tokenizers(
    sample: Sequence[Pair],
    size: int,
    joint: bool,
    tags: Sequence[str] = (),
    required: str = "",
    corpora: Sequence[Sequence[Pair]] = (),
) -> Tokenizers:
    """The `required` characters get pieces, however rare they are. So do those of each language in the `corpora`."""

    def train(sides: list[int], tags: Sequence[str]) -> SentencePieceTokenizer:
        texts = [[pair[side] for pair in corpus] for side in sides for corpus in corpora]
        tokenizer = _train_covering([pair[side] for side in sides for pair in sample], texts, size, required, tags)
        if (filled := tokenizer.vocabulary.size) < size:
            log.info(f"The corpus fills only {filled} of {size} pieces, so the vocabulary is smaller.")
        return tokenizer

    source = train([0, 1] if joint else [0], tags)
    return Tokenizers(source, source if joint else train([1], ()))


def child_pieces(parent: SentencePieceTokenizer, texts: Iterable[Sequence[str]], max_subwords: int) -> list[str]:
    """The characters and subwords to add for the languages in `texts` that `parent` covers badly.

    Each subword has a new letter, so text without the new characters is tokenized as before.
    """
    uncovered = find_uncovered(map(parent.normalize, texts), parent.characters())
    characters = sorted(one for one in uncovered.characters if one in uncovered.letters or not _SHARED_SIGN.match(one))
    if not (characters and parent.algorithm()):
        return characters
    alphabet = parent.characters().union(characters)
    child = _train_with_alphabet(uncovered.lines, _RESERVED_PIECES + len(alphabet) + max_subwords, alphabet)
    pieces = (piece for piece, _ in child.normal_pieces().values())
    subwords = [piece for piece in pieces if len(piece) > 1 and not uncovered.letters.isdisjoint(piece)]
    subwords = [piece for piece in subwords[:max_subwords] if not parent.has_piece(piece)]
    counts = _count_substrings(parent.with_tokens(characters + subwords), uncovered.lines)
    return characters + [piece for piece in subwords if counts[piece] >= _MIN_SUBWORD_COUNT]


def _count_substrings(tokenizer: SentencePieceTokenizer, lines: list[str]) -> Counter[str]:
    """Count each token of the lines, and each part of it, since BPE reaches a piece only by merging its parts."""
    pieces, counts = tokenizer.id_to_token(), Counter[str]()
    for token, count in Counter(chain.from_iterable(tokenizer.encode(lines))).items():
        for start, end in combinations(range(len(pieces[token]) + 1), 2):
            counts[pieces[token][start:end]] += count
    return counts


def _train_covering(
    sentences: list[str], texts: list[list[str]], size: int, required: str, tags: Sequence[str]
) -> SentencePieceTokenizer:
    """Train a second time, with a larger alphabet, if the first left a language of `texts` to bytes."""
    tokenizer = _train(sentences, size, required, tags)
    known = tokenizer.characters()
    room = (size - _RESERVED_PIECES - len(tags) - len(known)) // 2  # the other half is left for subwords
    if not (added := [character for character, _ in find_uncovered(texts, known).characters.most_common(room)]):
        return tokenizer
    log.info(f"Training it again with {len(added)} more characters, for a language that would be left to bytes.")
    return _train_with_alphabet([*sentences, *added], size, known.union(added), tags)  # the sample may lack some


def _train_with_alphabet(
    sentences: list[str], size: int, alphabet: Collection[str], tags: Sequence[str] = ()
) -> SentencePieceTokenizer:
    """SentencePiece's coverage limit overrides its required_chars. So lift it, and turn other characters into tabs."""
    others = re.compile(f"[^ {re.escape(''.join(alphabet))}]")
    return _train([others.sub("\t", sentence) for sentence in sentences], size, "", tags, character_coverage=1.0)


def _train(
    sentences: list[str], size: int, required: str, tags: Sequence[str], **options: Any
) -> SentencePieceTokenizer:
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
            **options,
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
    return SentencePieceTokenizer(model.getvalue())
