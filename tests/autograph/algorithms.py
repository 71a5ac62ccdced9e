"""Three algorithms in plain Python. Each takes NumPy or `keras.ops` as `xp`."""

import numpy as np

from tests.helpers import randn


def overlaps(xp, box, boxes):
    """Give the intersection over union of one box with each of some, all as (y, x, y, x)."""
    sides = xp.minimum(box[2:], boxes[:, 2:]) - xp.maximum(box[:2], boxes[:, :2])
    shared = xp.maximum(sides[:, 0], 0) * xp.maximum(sides[:, 1], 0)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return shared / (areas + (box[2] - box[0]) * (box[3] - box[1]) - shared)


def non_maximum_suppression(xp, detections):
    """Keep the best box, drop those that overlap it, and repeat. Give the rank of each kept box."""
    corners = detections[:, :2]
    boxes = xp.concatenate([corners, corners + 1 + xp.abs(detections[:, 2:4])], 1)
    scores = xp.exp(detections[:, 4])
    ranks, count = xp.zeros_like(scores), 0
    while xp.max(scores) > 0:
        best = xp.argmax(scores)
        count += 1
        ranks[best] = count
        scores[overlaps(xp, boxes[best], boxes) > 0.2] = 0
    return ranks


TRANSITIONS = randn(5, 5, seed=1)


def viterbi(xp, emissions):
    """Give the likeliest path of states, from the log-likelihood of each state at each time."""
    length = len(emissions)
    delta, psi = xp.zeros_like(emissions), xp.zeros_like(emissions, dtype="int32")
    delta[0] = emissions[0]
    for t in range(1, length):
        scores = xp.add(delta[t - 1][:, None], TRANSITIONS)
        delta[t] = xp.max(scores, 0) + emissions[t]
        psi[t] = xp.argmax(scores, 0)
    path = xp.zeros_like(psi[:, 0])
    path[-1] = xp.argmax(delta[-1])
    for t in range(length - 2, -1, -1):
        path[t] = psi[t + 1][path[t + 1]]
    return path


WORDS, BEAMS, LONGEST, END = 5, 2, 4, 0
EMBEDDINGS, READOUT = randn(WORDS, 5, seed=2), randn(5, WORDS, seed=3)


def attend(xp, cache, t, query):
    """Write the query into the cache, and give the log-probability of each next word."""
    cache["keys"][:, t] = query
    weights = xp.exp(xp.sum(cache["keys"] * query[:, None], -1) / 5)
    weights[:, t + 1 :] = 0
    mixed = xp.sum(weights[..., None] * cache["keys"], 1) / xp.sum(weights, 1)[:, None]
    logits = xp.matmul(mixed, READOUT)
    return logits - xp.log(xp.sum(xp.exp(logits), -1))[:, None]


def beam_search(xp, prompt):
    """Give the words of the best sequences. The search stops once the best one has ended."""
    words, scores = xp.zeros((BEAMS, LONGEST), "int32"), xp.zeros((BEAMS,), "float32")
    cache, context = {"keys": xp.zeros((BEAMS, LONGEST, 5), "float32")}, xp.mean(prompt, 0)
    last, t = xp.ones((BEAMS,), "int32"), 0
    scores[1:] = -1e9
    while t < LONGEST:
        query = xp.take(EMBEDDINGS, last, 0) + context
        totals = xp.reshape(scores[:, None] + attend(xp, cache, t, query), (-1,))
        best = xp.argsort(-totals)[:BEAMS]
        parents, last, scores = best // WORDS, best % WORDS, xp.take(totals, best)
        words, cache["keys"] = xp.take(words, parents, 0), xp.take(cache["keys"], parents, 0)
        words[:, t] = last
        t += 1
        if last[0] == END:
            break
    return words


ALGORITHMS = [non_maximum_suppression, viterbi, beam_search]
INPUTS = [randn(rows, 5, seed=rows) for rows in (4, 1, 7)]


def expected(algorithm, x):
    return algorithm(np, x.copy())
