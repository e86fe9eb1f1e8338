"""Which strings the patterns, formats and lengths of a schema let through."""

import base64
import datetime
import ipaddress
import itertools
import json
import pathlib
import re
import urllib.parse
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.text.constrained import accepted, closed, samples, validator_of
from support.text.constrained import schema_constraint as build

from jaxgen.constraints._compiler.patterns.ecma import SchemaPattern
from jaxgen.constraints._compiler.patterns.formats import ANNOTATION_FORMATS, INTEGER_FORMATS, STRING_FORMATS


def passing(schema, values):
    """The values that pass, which must not depend on whether they are escaped."""
    constraint = build({"type": "string", **schema})
    plain, escaped = (accepted(constraint, [json.dumps(v, ensure_ascii=how) for v in values]) for how in (False, True))
    assert list(map(json.loads, plain)) == list(map(json.loads, escaped))
    return list(map(json.loads, plain))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+\P{L}$", ["Zoë猫1"], ["a", "11"]),
        (r"^[\p{Lu}\d]$", ["É", "7"], ["é"]),
        (r"^(?<year>[0-9]{2})(?P<rest>a?)$", ["12", "12a"], ["1"]),
        (r"^\cJ\u{1F600}\ud83d\ude01$", ["\n😀😁"], ["\n😀😀"]),
        (r"^[^]$", ["\n"], [""]),
        (r"^[^]a]$", ["b"], ["]", "ba]"]),
        (r"^[\w-.]+$", ["a-b.c"], ["a,b"]),
        (r"^(?!foo)(?=.*[0-9]).{3,}$", ["fo1", "1foo"], ["foo1", "abc", "a1"]),
        (r"^([^,]+(,|$)){2}$", ["a,b", "a,b,"], ["ab"]),
        # Validators disagree on the others.
        (r"^\s$", [" ", "\t", "\xa0", "\u2003"], ["\ufeff", "\x1c", "\x85"]),
        (r"^\d\D$", ["1a", "1é"], ["٣a", "1٣"]),
        (r"^\W$", ["!", "€"], ["é", "\u0301"]),
        (r"^.$", ["a", "😀"], ["\n", "\r", "\u2028", "a\n"]),
    ],
)
def test_patterns_follow_ecma_262(pattern, good, bad):
    assert passing({"pattern": pattern}, good + bad) == good


def test_a_pattern_that_must_fail_fails_for_every_validator():
    assert passing({"not": {"pattern": r"^\d$"}}, ["a", "1", "٣", "1\n"]) == ["a"]


PATTERNS = st.recursive(
    st.sampled_from(["a", "b", "[^a]", "^", "$"]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("({}{})".format, st.sampled_from(["?=", "?!"]), inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}"])),
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(st.builds("{}{}{}".format, PATTERNS, PATTERNS, PATTERNS))
def test_random_patterns_match_where_re_finds_them(source):
    pattern = SchemaPattern(source, "it")
    for text in ("".join(letters) for size in range(5) for letters in itertools.product("ab\n", repeat=size)):
        found = bool(re.search(source, text))
        assert (text in pattern.sure) <= found <= (text in pattern.possible), text
        assert "\n" in text or (text in pattern.sure) == (text in pattern.possible), text


def test_lengths_count_characters_however_they_are_spelt():
    values = [piece * count for piece in ("a", "é", "😀", "\n", '"') for count in (2, 3, 5, 6)]
    assert passing({"minLength": 3, "maxLength": 5}, values) == [value for value in values if 3 <= len(value) <= 5]


def test_lengths_beside_a_format():
    values = ["a@b.org", "a@b.co", "ab@cde.org", "abc@def.org", "abcdefgh"]
    assert passing({"format": "email", "minLength": 7, "maxLength": 10}, values) == ["a@b.org", "ab@cde.org"]


def test_long_limits_take_no_states():
    schema = closed({f"s{n}": {"maxLength": 255} for n in range(10)} | {"long": {"pattern": "^.{0,100000}$"}})
    constraint = build(schema)
    texts = [json.dumps({"s3": "a" * first, "s4": "b" * second}) for first, second in [(255, 255), (256, 0), (0, 256)]]
    assert accepted(constraint, texts) == texts[:1]
    assert len(constraint.matcher.table.bits) == len(build({"type": "null"}).matcher.table.bits)


def test_dates_are_those_of_the_calendar():
    days = [(y, m, d) for y in (0, 1900, 2000, 2023, 2024) for m in range(14) for d in (0, 1, 28, 29, 30, 31, 32)]
    texts = [f'"{year:04}-{month:02}-{day:02}"' for year, month, day in days]
    validator = validator_of({"format": "date"})
    assert accepted(build({"format": "date"}), texts) == [t for t in texts if validator.is_valid(json.loads(t))]


def check_uri(text):
    assert urllib.parse.urlsplit(text).scheme
    assert urllib.parse.quote(text, safe="%/:?#@!$&'()*+,;=") == text


def check_duration(text):
    assert re.fullmatch(r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)", text)


def check_template(text):
    assert not set(re.sub(r"\{[^{}]+\}", "", text)) & set('{}<>" ')


FORMATS = {
    "time": (datetime.time.fromisoformat, ["23:59:01.5+02:00"], ["24:00:00Z", "12:00:00"]),
    "date-time": (datetime.datetime.fromisoformat, ["2024-02-29T00:00:00Z"], ["2023-02-29T00:00:00Z"]),
    "duration": (check_duration, ["P1Y2M3DT4H5M6S", "P2W", "PT5M"], ["P", "PT", "P1W2D", "P1H"]),
    "uuid": (uuid.UUID, [str(uuid.UUID(int=2**127 - 12345))], ["0" * 32]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.255"], ["192.0.2.256", "01.2.3.4"]),
    "ipv6": (ipaddress.IPv6Address, ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
    "hostname": (lambda text: text.encode("idna"), ["a-1.example.org"], ["-a.org", "a..b", "a" * 64, "a_b"]),
    "email": (validator_of({"format": "email"}).validate, ["a.b+c@mail.example.org"], ["a..b@c.org", "a@b."]),
    "uri": (check_uri, ["https://u@example.org:80/a%20b?c=d#e", "urn:a:b"], ["/a", "a://b c", "a:%2", "a:b#c#"]),
    "uri-reference": (urllib.parse.urlsplit, ["../a?b", "", "#a", "a:b"], ["\\a", ":a"]),
    "uri-template": (check_template, ["/a/{b}{?c,d*}"], ["{", "{a b}"]),
    "byte": (lambda text: base64.b64decode(text, validate=True), ["", "YQ==", "YWI="], ["YQ", "Y==="]),
    "regex": (re.compile, [r"^(a|b+)[0-9_-]{1,3}\.$"], ["(", "*", "[z-a]"]),
}


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    parse, good, bad = FORMATS[name]
    assert passing({"format": name}, good + bad) == good
    for text in samples("bytes", build({"format": name}), 200):
        parse(json.loads(text))


def test_the_formats_in_the_docs_are_those_that_are_known():
    page = (pathlib.Path(__file__).parents[4] / "docs/constraints.md").read_text()
    rows = page.partition("| Formats |")[2].partition("\n\n")[0]
    listed = {name for cell in re.findall(r"^\|(.*?)\|", rows, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}
    assert listed - INTEGER_FORMATS.keys() == STRING_FORMATS | ANNOTATION_FORMATS


def test_an_unknown_format_warns():
    with pytest.warns(UserWarning, match="the format 'currency' at # is unknown"):
        assert passing({"format": "currency"}, ["a"]) == ["a"]
