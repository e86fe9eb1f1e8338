"""Answers questions about a table with SQL, under a grammar that knows the table's columns, so each query runs."""

import argparse
import json
import sqlite3
from collections.abc import Sequence

import jaxgen

TABLE = "CREATE TABLE cities (name TEXT, country TEXT, population INTEGER)"
ROWS = [("Paris", "France", 2100000), ("Lyon", "France", 520000), ("Rome", "Italy", 2750000), ("Pisa", "Italy", 90000)]
QUESTIONS = ["Which cities are in France?", "How many cities have over 100000 people?", "What is the largest city?"]
EXAMPLES = """\
CREATE TABLE books (title TEXT, author TEXT, pages INTEGER);
-- Which books are by Austen?
SQL: SELECT title FROM books WHERE author = 'Austen';
-- How many books have over 300 pages?
SQL: SELECT COUNT(*) FROM books WHERE pages > 300;
-- What is the longest book?
SQL: SELECT title FROM books ORDER BY pages DESC LIMIT 1;
"""


def grammar_for(database: sqlite3.Connection, table: str) -> str:
    columns = database.execute("SELECT name, type FROM pragma_table_info(?)", [table]).fetchall()
    texts, numbers = (
        " | ".join(json.dumps(name) for name, own in columns if own == kind) for kind in ("TEXT", "INTEGER")
    )
    return rf"""
start: " SELECT " outputs " FROM {table}" (" WHERE " test)? order? ";"
outputs: "*" | "COUNT(*)" | ("MAX(" | "MIN(" | "SUM(") number ")" | column (", " column)?
test: comparison ((" AND " | " OR ") comparison)?
comparison: text " = " /'[A-Za-z ]{{1,20}}'/ | number (" < " | " > " | " = ") /[0-9]{{1,9}}/
order: " ORDER BY " column (" ASC" | " DESC")? (" LIMIT " /[1-9]/)?
column: text | number
text: {texts}
number: {numbers}
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    args = parser.parse_args(argv)

    database = sqlite3.connect(":memory:")
    database.execute(TABLE)
    database.executemany("INSERT INTO cities VALUES (?, ?, ?)", ROWS)
    prompts = [f"{EXAMPLES}{TABLE};\n-- {question}\nSQL:" for question in args.questions]
    out = jaxgen.Pipeline.from_pretrained(args.model)(
        prompts, grammar=grammar_for(database, "cities"), max_new_tokens=64
    )
    for (result,) in out.generations:
        rows = database.execute(result.text).fetchall() if result.finished else "cut short by the budget"
        print(f"{result.text.strip()}: {rows}")


if __name__ == "__main__":
    main()
