"""MkDocs leaves out a name that has no docstring, and a module that has no page, without a warning."""

from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent


def test_every_public_name_is_in_the_reference():
    package = griffe.load("jaxgen", search_paths=[ROOT])
    modules = [package[name] for name in [*package.exports, "harness", "server"] if package[name].is_module]
    assert {module.name for module in modules} >= {"decode", "transforms", "models", "text"}
    for module in modules:
        assert f"::: {module.path}\n" in (ROOT / "docs" / "api" / f"{module.name}.md").read_text()
        assert [name for name in module.exports if not module[name].docstring] == []
