"""The sampled ids against exact probabilities, on a model whose logits are a row of a table."""

import functools

import numpy as np
import pytest

import jaxgraph
from tests.generation.bigrams import bigram

LOGITS = np.array([2, 1.5, 1.5, 0.25, 0, -0.5, -2, -np.inf], np.float32)
ROWS, PROMPT = 4000, [0, 5]


@functools.cache
def model():
    return jaxgraph.load(bigram(np.tile(LOGITS, (len(LOGITS), 1))))


def exact(seen, temperature=1, top_k=8, top_p=1, repetition_penalty=1):
    """As the paper of each filter defines it. An id that ties with the last one kept is kept."""
    scores = LOGITS.astype(float)
    for id in set(seen):
        scores[id] *= repetition_penalty if scores[id] < 0 else 1 / repetition_penalty
    weights = np.exp(scores / temperature)
    weights[weights < np.sort(weights)[::-1][min(top_k, 8) - 1]] = 0
    likelier = np.array([weights[weights > each].sum() for each in weights])
    weights[likelier >= top_p * weights.sum()] = 0
    return weights / weights.sum()


def assert_drawn_from(ids, probabilities):
    counts, expected = np.bincount(ids, minlength=len(LOGITS)), probabilities * len(ids)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected * (1 - probabilities))).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 3, "top_k": 4},
        {"temperature": 1, "top_k": 2},
        {"temperature": 1, "top_k": 1000},
        {"temperature": 1, "top_p": 0.85},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 2, "top_k": 6, "top_p": 0.8, "repetition_penalty": 3},
    ],
    ids=str,
)
def test_the_distribution(settings):
    replies = model().with_state().generate([PROMPT] * ROWS, max_new_tokens=2, seed=0, **settings)
    first, second = np.transpose(replies)
    assert_drawn_from(first, exact(PROMPT, **settings))
    likeliest = np.bincount(first).argmax()  # after which the next draw is independent of it
    assert_drawn_from(second[first == likeliest], exact([*PROMPT, likeliest], **settings))


def test_a_seed_repeats_and_no_seed_does_not():
    def sampled(seed):
        return model().with_state().generate([PROMPT], max_new_tokens=60, temperature=1, seed=seed)

    assert sampled(7) == sampled(7) != sampled(7 + 2**32)
    assert sampled(None) != sampled(None)


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-300])
def test_a_temperature_near_zero_is_greedy(temperature):
    replies = model().with_state().generate([PROMPT], max_new_tokens=9, temperature=temperature)
    assert replies == [[0] * 9]
