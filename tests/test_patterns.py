"""A pattern is stated only when it explains the error, and a breach lists the elements that failed."""

import numpy as np
import pytest

from helpers import breach, stages

RAMP = np.arange(500)
NOISE = np.random.default_rng(0).normal(size=(2, 20, 500)).astype(np.float32)


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


@pytest.fixture
def compare(parity, tmp_path):
    def call(reference, candidate, *words):
        for name, array in (("a", reference), ("b", candidate)):
            np.savez(tmp_path / name, x=array)
        return parity("compare", "a.npz", "b.npz", *words)

    return call


@pytest.mark.parametrize(
    ("reference", "candidate", "words", "expected"),
    [
        (RAMP, changed(RAMP, 400, 0), (), ["The error is in 1 of 500 places: 400."]),
        (RAMP * 1.0, changed(RAMP * 1.0, 400, 0), ("--atol", 2), ["The error is in 1 of 500 places: 400."]),
        # Sorted, any two samples of one distribution look alike.
        (NOISE[0].ravel(), NOISE[1].ravel(), (), []),
        # One massive element that is halved does not make the whole tensor so.
        (changed(NOISE[0, 0], 7, 1e4), changed(NOISE[0, 0], 7, 5e3), (), ["The error is in 1 of 500 places: 7."]),
        # The larger error is in elements that pass.
        (
            np.array([1e6, 1e6, 1, 1]),
            np.array([1e6 + 900, 1e6, 1, 1.1]),
            ("--atol", 0, "--rtol", 1e-3),
            ["The error is in 1 of 4 places: 3."],
        ),
        (NOISE[0], NOISE[0] * np.float32(8), (), ["The output is the reference times 8.000000."]),
        (RAMP, RAMP + 1, (), ["The output is the reference plus 1.0000e0."]),
        (NOISE[0], NOISE[0] + NOISE[1, 0], (), ["The output is the reference plus one offset for each channel."]),
        (
            NOISE[0],
            NOISE[0][:, ::-1],
            (),
            [
                "The output is the reference with its channels permuted: "
                "500 of 500 have moved, and 0 holds the reference's 499."
            ],
        ),
    ],
)
def test_only_what_explains_the_error_is_said(compare, reference, candidate, words, expected):
    assert breach(compare(reference, candidate, *words))["pattern"] == expected


def test_integers_beyond_a_floats_precision_are_listed_where_they_differ(compare):
    large = RAMP + 2**60
    worst = stages(compare(large, changed(large, 300, large[300] + 1)))["x"]["detail"]["worst"]
    assert [element["coordinates"] for element in worst] == [[300]]
