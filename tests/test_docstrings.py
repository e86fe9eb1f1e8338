"""Runs the example of each public name, after the start that the API reference gives."""

import inspect
import re
from pathlib import Path

import pytest

from jaxgen import constraints, decode, models, server, testing, text, transforms

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
MODULES = [constraints, decode, models, server, testing, text, transforms]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
EXAMPLES = {name: found for name, value in PUBLIC.items() if (found := BLOCK.search(value.__doc__ or ""))}


@pytest.fixture(scope="module")
def start():
    names = {"__name__": __name__}
    exec(BLOCK.search((Path(__file__).parent.parent / "docs/api/index.md").read_text())[2], names)
    return names


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(inspect.cleandoc("\n" + EXAMPLES[name][2]), name, "exec"), dict(start))


def test_each_strategy_and_entry_point_has_an_example():
    strategies = {name for name, x in PUBLIC.items() if inspect.isclass(x) and issubclass(x, PUBLIC["Strategy"])}
    main = {"generate", "stream", "score", "prefill", "generate_many", "chain", "load_model", "Pipeline", "Model"}
    assert EXAMPLES.keys() >= strategies | main
