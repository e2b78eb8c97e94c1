"""The comparison that most tests rest on."""

import math

import pytest

from tests.graphs import assert_close


def test_nan_fails_even_on_both_sides():
    with pytest.raises(AssertionError):
        assert_close({"auc": math.nan}, {"auc": math.nan})


def test_an_expected_nan_must_be_in_its_place():
    assert_close([1.0, math.nan], [1.0, math.nan], nan_expected=True)
    with pytest.raises(AssertionError):
        assert_close([math.nan, 1.0], [1.0, math.nan], nan_expected=True)
