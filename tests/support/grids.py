"""Wide grids of cases, of which `make test` runs a few and `make test-slow` the rest."""

import pytest


def grid(cases, quick):
    """The cases for `parametrize`, marked slow unless they are among `quick`. A tuple holds several arguments."""
    cases = list(cases)
    assert all(case in cases for case in quick), "a quick case is not in the grid"
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=[] if case in quick else pytest.mark.slow)
        for case in cases
    ]
