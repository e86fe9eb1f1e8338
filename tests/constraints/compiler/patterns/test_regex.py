"""Which texts a pattern or a choice lets through, against `re`."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.text.constrained import accepted, tokenizer, toy_tokenizer

from jaxgen import constraints
from jaxgen.constraints._compiler import limits
from jaxgen.constraints._compiler.patterns import python


def texts_over(alphabet, longest):
    return ["".join(chars) for size in range(longest + 1) for chars in itertools.product(alphabet, repeat=size)]


def assert_as_re(pattern, texts):
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert accepted(constraints.regex(tokenizer("bytes"), pattern), texts) == expected
    return expected


@pytest.mark.parametrize(
    "pattern",
    ["a|ab|abb", "|a", "a*?", "a+?b??", "(a|ab)(b|)", "a{,2}b{2,}", "", "^a$|^b+$", r"\A(ab$|b)\Z", "(?x) a  b  # why"],
)
def test_no_match_is_lost_to_order_laziness_or_syntax(pattern):
    assert assert_as_re(pattern, texts_over("ab", 5))


# Where dialects differ: digits, marks and spaces beyond ASCII, letters with a third case, and the ends of Unicode.
CHARACTERS = [
    *"aAkKsSiI_7 \n\r\t&[-~é",
    *map(chr, [0, 0x1C, 0x85, 0xA0, 0xB2, 0xDF, 0x130, 0x131, 0x17F, 0x301, 0x663]),
]
CHARACTERS += map(chr, [0x200D, 0x203F, 0x212A, 0x732B, 0xD7FF, 0xE000, 0x1D7D8, 0x1F600, 0x10FFFF])


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\d", r"\w", r"\s", r"\W", r"[^\S\n]", r"(?a)\w", r"(?a:\s|(?u:\d))", ".", "(?s).", "[^a]"),
        *("(?i)k", "(?i)[h-t]", "(?i)[^s]", "(?ai)k", "(?i:a|(?-i:k))", r"[a\&\&\[]", r"\N{DIGIT SEVEN}|\0"),
    ],
)
def test_classes_hold_the_characters_that_re_gives_them(pattern):
    assert assert_as_re(pattern, CHARACTERS)


PATTERNS = st.recursive(
    st.sampled_from(["a", "é", "[^a]", ".", ""]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+?", "?", "{2}", "{1,2}?"])),
    ),
    max_leaves=8,
)


@given(st.builds("{}{}|{}".format, PATTERNS, PATTERNS, PATTERNS))
def test_random_patterns(pattern):
    assert_as_re(pattern, texts_over("aé\n", 4))


def test_a_long_count_of_anything_stays_small():
    assert assert_as_re("a.{28}", ["a" * 28, "a" * 29, "a\0\2" + "\0\1" * 13, "a" * 30])


def test_options_are_plain_text_and_may_start_with_each_other():
    options = ["a", "a.", "a.*", "", " a", "(", "\\", "猫\n", "\0", "\0\2"]
    others = ["ab", "a..", " ", "a ", "猫", "\0\1"]
    assert accepted(constraints.choice(tokenizer("bytes"), iter(options)), options + others) == options


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", r"'\(a' is not a valid regular expression: missing \).* position 0"),
        (r"\p{L}", "bad escape"),
        ("a{99999999999}", "not a valid regular expression"),
        (r"(a)\1", "backreference"),
        ("(?=a)a", "lookahead"),
        ("a(?<!b)", "lookbehind"),
        ("(a)?(?(1)b|c)", "conditional"),
        ("a*+a", "possessive"),
        ("(?>a|ab)c", "atomic"),
        (r"a\b", "word boundary"),
        ("a$b", "anchor"),
        ("(^a)+", "anchor"),
        (r"[^\s\S]", r"any character of \[\^\\s\\S\]"),
        (r"\ud800", "cannot spell"),
        ("(a" * 300 + ")?" * 300, "nested too deeply"),
        ("a{60000}", "too large: counting to 60,000 takes more than 50,000 states"),
        ("[ab]*a[ab]{15}", "too large: the automaton of a pattern has more than 50,000 states"),
        ("((a{1000}){1000}){1000}", "too large: with its counts written out, .* 50,000 states"),
        (r"\w{500}", "too large: its automaton has more than 131,072 states"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_patterns(pattern, message):
    with pytest.raises(ValueError, match=message):
        constraints.regex(tokenizer("bytes"), pattern)


def test_a_long_count_of_a_wide_class():
    assert assert_as_re(r"[\w\s,.]{1,200}", ["", "Zoë, 猫.", "a!", "a" * 200, "a" * 201])


def test_the_private_parser_of_re_still_gives_the_trees_that_are_read():
    def plain(tree):
        if hasattr(tree, "name"):
            return tree.name
        return tree if isinstance(tree, int | None) else [plain(part) for part in tree]

    tree = python.parse(r"(?s)^(?i:a|bc)[^x-z\d]*?[^q].{2,3}(?=d)(?<!e)\Z", "it")
    assert tree.state.flags & re.DOTALL
    assert plain(tree) == [
        ["AT", "AT_BEGINNING"],
        [
            "SUBPATTERN",
            [None, re.IGNORECASE, 0, [["BRANCH", [None, [[["LITERAL", 97]], [["LITERAL", 98], ["LITERAL", 99]]]]]]],
        ],
        [
            "MIN_REPEAT",
            [0, "MAXREPEAT", [["IN", [["NEGATE", None], ["RANGE", [120, 122]], ["CATEGORY", "CATEGORY_DIGIT"]]]]],
        ],
        ["NOT_LITERAL", 113],
        ["MAX_REPEAT", [2, 3, [["ANY", None]]]],
        ["ASSERT", [1, [["LITERAL", 100]]]],
        ["ASSERT_NOT", [-1, [["LITERAL", 101]]]],
        ["AT", "AT_END_STRING"],
    ]


@pytest.mark.parametrize("pattern", [".{300}", "a"], ids=["while tokens are grouped", "once it is padded"])
def test_a_table_past_its_size(pattern, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 2**14)
    with pytest.raises(ValueError, match="too large: its table would take more than"):
        constraints.regex(tokenizer("bytes"), pattern)


@pytest.mark.parametrize(
    ("build", "argument", "message"),
    [
        (constraints.choice, ["cat", "a 猫"], "cannot spell '猫', which the option 'a 猫' needs"),
        (constraints.regex, "cat|dog\n", r"cannot spell '\\n', which the pattern"),
        (constraints.regex, "[一-龥]+", r"cannot spell any character of \[一-龥\]"),
        (
            constraints.json_schema,
            {"properties": {"a": {"type": "null"}}},
            "cannot spell '{', which the schema at # needs",
        ),
        (constraints.json_schema, {"items": {"enum": ["cat", "猫"]}}, "cannot spell '猫', which the schema at #/items"),
    ],
)
def test_text_that_t5_cannot_spell(build, argument, message):
    with pytest.raises(ValueError, match=message):
        build(tokenizer("t5"), argument)


def test_characters_that_no_sequence_of_tokens_puts_together():
    words = toy_tokenizer("ab", "c")
    with pytest.raises(ValueError, match="cannot spell the option 'ac'"):
        constraints.choice(words, ["abc", "ac"])
    with pytest.raises(ValueError, match="cannot spell any text that matches"):
        constraints.regex(words, "a+c")


@pytest.mark.parametrize(
    ("build", "argument", "error", "message"),
    [
        (constraints.choice, "yes", TypeError, "list of strings"),
        (constraints.choice, ["yes", 1], TypeError, "must be a string, got 1"),
        (constraints.choice, [], ValueError, "options is empty"),
        (constraints.regex, re.compile("a"), TypeError, "pattern must be a string"),
    ],
)
def test_bad_arguments(build, argument, error, message):
    with pytest.raises(error, match=message):
        build(tokenizer("bytes"), argument)
