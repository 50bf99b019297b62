"""Each format's example still gives the conversations and training rows in the file beside it."""

import runpy

import pytest
from support import FIXTURES, ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/expected.py"))
EXAMPLES, describe, expected_file = SCRIPT["EXAMPLES"], SCRIPT["describe"], SCRIPT["expected_file"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_its_expected_output(name):
    """After a change that is meant to alter it, run `make expected` and read the diff."""
    assert describe(name) == expected_file(name).read_bytes().decode()


def test_each_example_has_an_expected_output_and_none_is_left_over():
    assert set(FIXTURES.glob("*.expected.txt")) == set(map(expected_file, EXAMPLES))
