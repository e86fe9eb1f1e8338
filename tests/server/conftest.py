import pytest
from support.text.serving import serving
from support.text.spelling import pipeline


@pytest.fixture(scope="session")
def pipe():
    return pipeline("small")


@pytest.fixture(scope="module")
def served(pipe):
    with serving(pipe) as served:
        yield served
