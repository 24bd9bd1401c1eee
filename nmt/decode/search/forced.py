"""Forced decoding: the log-probabilities of given outputs, through the same model calls that a search makes."""

from collections.abc import Sequence

import numpy as np
import torch

from nmt.data.store import Sentences
from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, Results, Segment

_TOKENS_PER_PASS = {"cpu": 256, "cuda": 4096}  # each token needs a row of logits


def forced_decode(replica: Replica, segments: Sequence[Segment]) -> Results:
    model, vocabulary, rows = replica.model, replica.target, np.arange(len(segments))
    targets = Sentences.from_ids([segment.target for segment in segments], vocabulary)
    labels = replica.upload(targets.padded(rows)[0])
    inputs = torch.nn.functional.pad(labels, (1, -1), value=vocabulary.bos)
    state, count, parts = replica.start(segments, 1), max(_TOKENS_PER_PASS[replica.device.type] // len(rows), 1), []
    for tokens, expected in zip(inputs.split(count, 1), labels.split(count, 1), strict=True):
        log_probs = model.head.log_probs(model.advance(tokens[:, None].contiguous(), state)[:, 0], state.memory)
        parts.append(log_probs.gather(2, expected[:, :, None])[:, :, 0])
    scored = torch.cat(parts, dim=1)
    if vocabulary.search_forces_bos:  # as in a search, the forced BOS is not scored
        scored[:, 0].masked_fill_(labels[:, 0] == vocabulary.forced_bos[0], 0.0)
    outputs = zip(targets.lists(rows), scored.tolist(), strict=True)
    unpadded = ((ids, scores[: len(ids) + 1]) for ids, scores in outputs)
    return [[Candidate(ids, sum(scores), scores)] for ids, scores in unpadded]
