"""The log-probabilities of given outputs, through the same calls as a search makes."""

import numpy as np
import torch

from nmt.data.store import Sentences
from nmt.decode.search import Candidate, Found
from nmt.models.contract import Model
from nmt.models.state import Memory

_TOKENS_IN_A_PASS = {"cpu": 256, "cuda": 4096}  # each takes a row as long as the vocabulary


def force(model: Model, memory: Memory, targets: Sentences) -> Found:
    rows, vocabulary, device = np.arange(len(targets)), targets.vocabulary, memory.mask.device
    labels = torch.from_numpy(targets.padded(rows)[0]).to(device)
    inputs = torch.nn.functional.pad(labels, (1, -1), value=vocabulary.bos)
    state, count, parts = model.start(memory, 1), max(_TOKENS_IN_A_PASS[device.type] // len(rows), 1), []
    for fed, wanted in zip(inputs.split(count, 1), labels.split(count, 1), strict=True):
        log_probs = model.head.log_probs(model.advance(fed[:, None].contiguous(), state)[:, 0], state.memory)
        parts.append(log_probs.gather(2, wanted[:, :, None])[:, :, 0])
    found = torch.cat(parts, dim=1)
    if vocabulary.forces_lead:  # it costs a search nothing
        found[:, 0].masked_fill_(labels[:, 0] == vocabulary.lead[0], 0.0)
    sentences = ((ids, scores[: len(ids) + 1]) for ids, scores in zip(targets.lists(rows), found.tolist(), strict=True))
    return [[Candidate(ids, sum(scores), scores)] for ids, scores in sentences]
