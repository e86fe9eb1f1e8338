"""Runs the extraction recipe at a reduced size."""

import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest

RECIPE = Path(__file__).parents[2] / "examples" / "extract_record.py"


def test_it_finds_the_facts_and_ranks_distinct_valid_records(capsys):
    recipe = runpy.run_path(str(RECIPE))
    recipe["main"](["--num-beams", "4", "--max-new-tokens", "32"])
    rows = re.findall(r"^ *([\d.]+)% (.*)$", capsys.readouterr().out, re.MULTILINE)
    shares, records = [float(share) for share, _ in rows], [json.loads(record) for _, record in rows]

    for record in records:
        jsonschema.validate(record, recipe["Person"].model_json_schema())
    assert (records[0]["name"], records[0]["birth_year"]) == ("Ada Lovelace", 1815)
    assert len({record for _, record in rows}) == len(rows) > 1
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=0.2)
