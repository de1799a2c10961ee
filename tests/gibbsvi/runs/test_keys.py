"""Keys and seeds depend on values alone, and never change: stored results are found by them."""

import hashlib

import numpy as np
import pytest
from scipy import stats

from gibbsvi.runs import derive_seed, digest


def test_a_digest_is_the_sha256_of_sorted_compact_json():
    expected = hashlib.sha256(b'{"lam":["n^-0.5",0.1],"n":512}').hexdigest()
    assert digest({"n": 512, "lam": ["n^-0.5", 0.1]}) == expected
    assert digest({"lam": ("n^-0.5", np.float64(0.1)), "n": 512.0}) == expected
    assert derive_seed(0, "data") == int(hashlib.sha256(b'[0,"data"]').hexdigest()[:16], 16) // 2


def test_different_values_have_different_digests():
    values = [1, "1", True, [1], None, 0, False, 0.1, np.nextafter(0.1, 1), np.nan, np.inf, "nan"]
    values += [np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((2, 3), int), np.zeros(0), np.zeros(())]
    values += [np.zeros(1), ["ab", "c"], ["a", "bc"]]
    assert len({digest(value) for value in values}) == len(values)


def test_an_array_counts_by_content_not_layout():
    array = np.arange(12.0).reshape(3, 4)
    assert digest(np.asfortranarray(array)) == digest(array.astype(">f8")) == digest(array)
    assert digest(array[:, ::2]) == digest(array[:, ::2].copy())


def test_an_object_is_no_key():
    with pytest.raises(TypeError, match="function"):
        digest({"loss": lambda: 0})


def test_neighbouring_values_give_unrelated_seeds():
    seeds = np.array([derive_seed(0, n, r) for n in range(50) for r in range(50)], dtype=np.int64)
    assert len(set(seeds)) == len(seeds)
    assert stats.kstest(seeds / 2.0**63, "uniform").pvalue > 0.001
