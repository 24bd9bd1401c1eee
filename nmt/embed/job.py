"""The `nmt-embed` command: train or convert vectors, then query or evaluate them."""

import math
import os
from collections.abc import Iterator

from nmt.embed.checks import check_output, non_default_options
from nmt.embed.config import EmbedJob
from nmt.embed.evaluation import EvalResult, VectorSpace, read_analogies, read_similarity_pairs
from nmt.errors import UserError
from nmt.io.word_vectors import read_vectors, write_vectors
from nmt.log import log
from nmt.options import check_options

_QUERY_OPTIONS = ("vectors", "output", "encoding", "neighbours", "top", "similarity", "analogies")


def run_job(job: EmbedJob) -> Iterator[str]:
    """Yield the lines to print."""
    check_options(job)
    has_queries = bool(job.neighbours or job.similarity or job.analogies)
    if job.output:
        check_output(job.output, [job.vectors, job.similarity, job.analogies])
    elif has_queries and not job.vectors:
        raise UserError("queries need vectors; give vectors=FILE, or input and output to train them")
    # Read these first, so that a mistyped name fails before training.
    pairs = job.similarity and read_similarity_pairs(job.similarity, job.encoding)
    sections = job.analogies and read_analogies(job.analogies, job.encoding)
    if job.vectors:
        if unused := [key for key in non_default_options(job) if key not in _QUERY_OPTIONS]:
            raise UserError(f"{unused[0]} is for training, and vectors={job.vectors} are already trained; drop one")
        if not (has_queries or job.output):
            raise UserError("give neighbours, similarity or analogies to query the vectors, or output to convert")
        vectors = read_vectors(job.vectors, job.encoding)
        if job.output:
            write_vectors(job.output, len(vectors.words), vectors.table.shape[1], zip(*vectors, strict=True))
        if not has_queries:
            return
    else:
        from nmt.embed.fit import fit_vectors  # late, so that queries do not wait for torch
        from nmt.parallel.launch import is_under_torchrun

        output = fit_vectors(job)
        if not has_queries or (is_under_torchrun() and os.environ["RANK"] != "0"):
            return
        vectors = read_vectors(str(output))
    space = VectorSpace(vectors)
    if job.neighbours:
        yield from _describe_neighbors(space, job.neighbours, job.top)
    if pairs:
        yield _describe_similarity(space.similarity(pairs), str(job.similarity))
    if sections:
        results = {name: space.analogies(questions) for name, questions in sections.items()}
        yield from _describe_analogies(results, job.analogies)


def _describe_neighbors(space: VectorSpace, words: list[str], count: int) -> Iterator[str]:
    neighbors = {word: space.nearest_neighbors(word, count) for word in words}
    if unknown := [word for word in neighbors if not neighbors[word]]:
        subword = f"▁{unknown[0]}"
        hint = f"for subwords, try {subword}" if space.nearest_neighbors(subword, 1) else "try a more common word"
        if not any(neighbors.values()):
            raise UserError(f"there is no vector for {unknown[0]!r}; {hint}")
        log.warning(f"There is no vector for {', '.join(map(repr, unknown))}; {hint}.")
    yield from (f"{word}\t{other}\t{cosine:.4f}" for word, nearest in neighbors.items() for other, cosine in nearest)


def _describe_similarity(result: EvalResult, path: str) -> str:
    if math.isnan(result.score):
        raise UserError(f"{result.covered} of the {result.total} pairs in {path} have vectors, too few to correlate")
    return f"similarity: Spearman {result.score:.4f} on {result.covered} of {result.total} pairs"


def _describe_analogies(sections: dict[str, EvalResult], path: str | None) -> Iterator[str]:
    overall = EvalResult(*map(sum, zip(*sections.values(), strict=True)))
    if not overall.covered:
        raise UserError(f"none of the {overall.total} questions in {path} has vectors for all four words")
    named = {f"analogies, {name}": result for name, result in sections.items() if len(sections) > 1 and result.covered}
    for name, (correct, covered, total) in (named | {"analogies": overall}).items():
        yield f"{name}: {correct / covered:.2%} right, {correct} of {covered}; {total - covered} more lack a vector"
