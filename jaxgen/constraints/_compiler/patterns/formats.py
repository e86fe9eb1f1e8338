"""The formats that are enforced. Where a standard has forms that validators disagree on, those are left out."""

import functools
import math

from jaxgen.constraints._compiler.automata.language import Language
from jaxgen.constraints._compiler.patterns.python import full_matches

_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
DATE = f"(?:(?:{_YEAR})-(?:{_DAY})|(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?"
_TIME = f"{LOCAL_TIME}(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

HEX = "[0-9A-Fa-f]"
OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"
_GROUP = f"{HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    some = f"{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return f"(?:{some}){'?' * (least == 0)}"


_SHORTENED = "|".join(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))
IPV6 = f"(?:{_groups(8, 8)}|{_SHORTENED}|::(?:[fF]{{4}}:)?{IPV4})"

_ATOM = "[A-Za-z0-9_%+'-]+"
LABEL = "[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{LABEL}\.)+[A-Za-z]{{2,}}"
_SHORT_LABEL = "[A-Za-z0-9](?:-?[A-Za-z0-9]){0,31}"  # At most 63 characters, and never the "--" of Punycode.
_HOSTNAME = rf"{_SHORT_LABEL}(?:\.{_SHORT_LABEL})*"

_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*"
_BEYOND_ASCII = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"


def _in_uri(more: str) -> str:
    return f"(?:[A-Za-z0-9._~!$&'()*+,;={more}-]|%{HEX}{HEX})"


def _uri(more: str = "", relative: bool = False) -> str:
    """As RFC 3986 has it, without IPv6 hosts. `more` are further characters that need no escape."""
    segment = _in_uri(f":@{more}")
    path, query = f"(?:/{segment}*)*", f"{_in_uri(f':@/?{more}')}*"
    authority = f"//(?:{_in_uri(f':{more}')}*@)?{_in_uri(more)}*(?::[0-9]*)?{path}"
    start = f"{_SCHEME}:(?:{authority}|/?(?:{segment}+{path})?)"
    if relative:
        start += f"|{authority}|/(?:{segment}+{path})?|(?:{_in_uri(f'@{more}')}+{path})?"
    return rf"(?:{start})(?:\?{query})?(?:#{query})?"


_VARIABLE = r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*(?::[1-9][0-9]{0,2}|\*)?"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_BASE64 = "[A-Za-z0-9+/]"

_IN_CLASS = r"(?:a-[fz]|A-[FZ]|[01]-9|[A-Za-z0-9_ .,:;@#%/+*?!=$()]|\\[-dswDSW.\\/\[\]])"
_REGEX_ATOM = rf"(?:[A-Za-z0-9 !\"#%&',./:;<=>@_~-]|\\[dswDSW.\\/*+?^$|()\[\]{{}}]|\[\^?{_IN_CLASS}+-?\])"
_QUANTIFIER = r"(?:(?:[*+?]|\{[0-9],?\}|\{[01],[1-9][0-9]?\})\??)?"
_FLAT_REGEX = f"(?:{_REGEX_ATOM}{_QUANTIFIER}|[$^|])"

_STRINGS = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "uuid": "-".join(f"{HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "ipv4": IPV4,
    "ipv6": IPV6,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "uri": _uri(),
    "uri-reference": _uri(relative=True),
    "iri": _uri(_BEYOND_ASCII),
    "iri-reference": _uri(_BEYOND_ASCII, relative=True),
    "uri-template": rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{HEX}{HEX}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "regex": rf"(?:{_FLAT_REGEX}|\((?:\?:)?{_FLAT_REGEX}*\){_QUANTIFIER})*",
    "byte": f"(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?",
}
_LONGEST = {"hostname": 253, "idn-hostname": 253}

STRING_FORMATS = frozenset(_STRINGS)
INTEGER_FORMATS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
ANNOTATION_FORMATS = frozenset({"float", "double", "binary", "password"})
"""OpenAPI's hints on how to store or show a value."""


@functools.cache
def string_format(name: str) -> tuple[Language, float]:
    """The strings of a format, and their maximum length."""
    return full_matches(_STRINGS[name]), _LONGEST.get(name, math.inf)
