"""All that `nmt-embed` does: train or convert vectors, and answer the questions that were put to them."""

import math
import os
from collections.abc import Iterator

from nmt.embed.checks import check_output, given_keys
from nmt.embed.config import EmbedJob
from nmt.embed.evaluation import Grade, Space, read_analogies, read_pairs
from nmt.errors import UserError
from nmt.io.word_vectors import read_vectors, write_vectors
from nmt.log import log
from nmt.options import check_options

_KEYS_FOR_A_FILE = ("vectors", "output", "encoding", "neighbours", "top", "similarity", "analogies")


def run_job(job: EmbedJob) -> Iterator[str]:
    """Yields the lines of the answers."""
    check_options(job)
    has_questions = bool(job.neighbours or job.similarity or job.analogies)
    if job.output:
        check_output(job.output, [job.vectors, job.similarity, job.analogies])
    elif has_questions and not job.vectors:
        raise UserError("questions need vectors; give vectors=FILE, or input and output to train them")
    # Read first, so that no training ends in a mistyped name.
    pairs = job.similarity and read_pairs(job.similarity, job.encoding)
    sections = job.analogies and read_analogies(job.analogies, job.encoding)
    if job.vectors:
        if idle := [key for key in given_keys(job) if key not in _KEYS_FOR_A_FILE]:
            raise UserError(f"{idle[0]} is for training, and vectors={job.vectors} are already trained; leave one out")
        if not (has_questions or job.output):
            raise UserError("give neighbours, similarity or analogies to question the vectors, or output to convert")
        vectors = read_vectors(job.vectors, job.encoding)
        if job.output:
            write_vectors(job.output, len(vectors.words), vectors.table.shape[1], zip(*vectors, strict=True))
        if not has_questions:
            return
    else:
        from nmt.embed.fit import fit_vectors  # late, so that questions do not wait for torch
        from nmt.parallel.launch import is_under_torchrun

        output = fit_vectors(job)
        if not has_questions or (is_under_torchrun() and os.environ["RANK"] != "0"):
            return
        vectors = read_vectors(str(output))
    space = Space(vectors)
    if job.neighbours:
        yield from _describe_neighbours(space, job.neighbours, job.top)
    if pairs:
        yield _describe_similarity(space.similarity(pairs), str(job.similarity))
    if sections:
        yield from _describe_analogies({name: space.analogies(some) for name, some in sections.items()}, job.analogies)


def _describe_neighbours(space: Space, words: list[str], count: int) -> Iterator[str]:
    found = {word: space.neighbours(word, count) for word in words}
    if unknown := [word for word in found if not found[word]]:
        hint = f"among pieces, try ▁{unknown[0]}" if space.neighbours(f"▁{unknown[0]}", 1) else "try a commoner word"
        if not any(found.values()):
            raise UserError(f"there is no vector for {unknown[0]!r}; {hint}")
        log.warning(f"There is no vector for {', '.join(map(repr, unknown))}; {hint}.")
    yield from (f"{word}\t{other}\t{cosine:.4f}" for word, nearest in found.items() for other, cosine in nearest)


def _describe_similarity(result: Grade, path: str) -> str:
    if math.isnan(result.score):
        raise UserError(f"{result.asked} of the {result.listed} pairs in {path} have vectors, too few to correlate")
    return f"similarity: Spearman {result.score:.4f} on {result.asked} of {result.listed} pairs"


def _describe_analogies(sections: dict[str, Grade], path: str | None) -> Iterator[str]:
    total = Grade(*map(sum, zip(*sections.values(), strict=True)))
    if not total.asked:
        raise UserError(f"none of the {total.listed} questions in {path} has vectors for all four words")
    named = {f"analogies, {name}": result for name, result in sections.items() if len(sections) > 1 and result.asked}
    for name, (right, asked, listed) in (named | {"analogies": total}).items():
        yield f"{name}: {right / asked:.2%} right, {right} of {asked}; {listed - asked} more lack a vector"
