"""A pydantic model accepts whatever is written for it."""

import collections
import datetime
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
import zoneinfo
from decimal import Decimal
from typing import Annotated, Any, Literal

import annotated_types
import pydantic
import pytest
from pydantic import Field
from support.text.constrained import INTEGER, accepted, samples
from support.text.constrained import schema_constraint as build
from typing_extensions import TypeAliasType


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(default=9, ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    size: Size | None = None


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    at: tuple[bool, float] | None = None
    toys: dict[str, int] = {}
    friends: list["Owner"] = []


def test_a_pydantic_model_accepts_every_sample():
    constraint = build(Owner)
    owners = [Owner.model_validate_json(text, strict=True) for text in samples("bytes", constraint, 200)]
    assert {type(owner.pet) for owner in owners} == {Cat, Dog}
    own = Owner(pet=Dog(size=Size.LARGE), at=(True, 1e-7), toys={"ball": 2}, friends=owners[:1]).model_dump_json()
    assert accepted(constraint, [own]) == [own]


class Trimmed(pydantic.BaseModel, str_strip_whitespace=True, str_min_length=2, str_max_length=3):
    s: str


class Base64(pydantic.BaseModel, val_json_bytes="base64", ser_json_bytes="base64"):
    b: Annotated[bytes, Field(min_length=2, max_length=4)]


class Aliased(pydantic.BaseModel, extra="allow", validate_by_name=True):
    __pydantic_extra__: dict[Annotated[str, Field(pattern="^[a-c]$")], bool]
    a: int = Field(0, alias="A")


class Count:
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return handler(int)

    @classmethod
    def __get_pydantic_json_schema__(cls, core, handler):
        return dict(INTEGER)


Network = TypeAliasType("Network", ipaddress.IPv4Network)
BEFORE, AFTER = pydantic.BeforeValidator(lambda value: value), pydantic.AfterValidator(lambda value: value)

# Each type, and a value whose JSON must be allowed.
TYPES = {
    "Decimal": (Decimal, "-12.50"),
    "Decimal with bounds": (Annotated[Decimal, Field(gt=0, le=Decimal("9.5"))], "9.5"),
    "Decimal with places": (Annotated[Decimal, Field(max_digits=4, decimal_places=2, ge=0)], "19.99"),
    "Decimal below one": (Annotated[Decimal, Field(max_digits=2, decimal_places=2)], "0.25"),
    "Decimal with digits": (Annotated[Decimal, Field(max_digits=3)], "1.25"),
    "Decimal in cents": (Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], "0.07"),
    "float in cents": (Annotated[float, Field(multiple_of=0.01, ge=0)], 120.5),
    "FiniteFloat": (pydantic.FiniteFloat, 1e-7),
    "Fraction": (fractions.Fraction, "1/3"),
    "complex": (complex, "1+2j"),
    "datetime": (datetime.datetime, "2024-02-29T12:00:00Z"),
    "NaiveDatetime": (pydantic.NaiveDatetime, "2024-02-29T12:00:00"),
    "time": (datetime.time, "12:00:00Z"),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "UUID4": (pydantic.UUID4, uuid.UUID(int=12345, version=4)),
    "HttpUrl": (pydantic.HttpUrl, "https://example.org/a?b=c"),
    "AnyUrl": (pydantic.AnyUrl, "ftp://example.org/a"),
    "PostgresDsn": (pydantic.PostgresDsn, "postgres://example.org:5432/a"),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, "2001:db8::1"),
    "IPv4Network": (ipaddress.IPv4Network, "192.0.2.0/24"),
    "IPvAnyInterface": (pydantic.IPvAnyInterface, "192.0.2.1/24"),
    "Path": (pathlib.Path, "a/b"),
    "Pattern": (re.Pattern, "^a+$"),
    "bytes": (Annotated[bytes, Field(max_length=2)], "ab"),
    "Base64Bytes": (pydantic.Base64Bytes, "YQ=="),
    "ByteSize": (pydantic.ByteSize, 1024),
    "stripped": (pydantic.constr(strip_whitespace=True, min_length=2), "a b"),
    "stripped by its model": (Trimmed, {"s": "ab"}),
    "pattern and lengths": (pydantic.constr(pattern=r"^\p{Lu}\w+$", min_length=3, max_length=20), "Éva"),
    "int keys": (dict[pydantic.PositiveInt, bool], {12: True}),
    "enum keys": (tuple[dict[Size, bool], dict[Level, bool]], ({"s": True}, {2: False})),
    "date keys": (dict[datetime.date, bool], {"2024-02-29": True}),
    "Counter": (collections.Counter[str], {"a": 2}),
    "dict of anything": (dict[str, Any], {"a": [1, {"b": None}]}),
    "JsonValue": (pydantic.JsonValue, [{"a": 1.5}]),
    "set": (set[str], {"a", "b"}),
    "set of an enum": (pydantic.conset(Size, min_length=2), {"s", "l"}),
    "bounds on a union": (Annotated[int | float, Field(ge=0, le=1)], 0.5),
    "bounds after a validator": (Annotated[int, Field(le=5), BEFORE, Field(gt=2, le=9)], 5),
    "pattern after a validator": (Annotated[str, AFTER, Field(pattern="^[ab]+$", max_length=3)], "aba"),
    "pattern after lowering": (Annotated[pydantic.constr(to_lower=True), AFTER, Field(pattern="^[aB]$")], "a"),
    "pattern with flags": (Annotated[str, Field(pattern=re.compile("^[a-c] b$", re.I | re.X))], "Ab"),
    "short SecretStr": (Annotated[pydantic.SecretStr, Field(min_length=10, max_length=10)], "0123456789"),
    "checks after a custom schema": (Annotated[Count, AFTER, Field(gt=7, le=9)], 9),
    "short HttpUrl": (Annotated[pydantic.HttpUrl, Field(max_length=13)], "http://a.io/"),
    "shared alias": (tuple[Network, Network], ("10.0.0.0/8", "11.0.0.0/8")),
    "bare set": (set, {1, "a"}),
    "bytes as base64": (Base64, {"b": b"\xff\xfe\xfd\xfc"}),
    "Base64UrlBytes": (Annotated[pydantic.Base64UrlBytes, Field(min_length=2)], "__4="),
    "extra names": (Aliased, {"b": True}),
    "Literal": (Literal[1, "a", None], 1),
}


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Possible:FutureWarning")
@pytest.mark.parametrize("name", TYPES)
def test_built_in_types(name):
    annotation, value = TYPES[name]
    model = pydantic.create_model("Model", x=(annotation, ...))
    constraint, own = build(model), model(x=value).model_dump_json(by_alias=True)
    assert accepted(constraint, [own]) == [own]
    for text in samples("bytes", constraint, 200):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    "annotation",
    [
        *(pydantic.PastDate, pydantic.FutureDatetime, Annotated[datetime.date, Field(gt=datetime.date(2000, 1, 1))]),
        *(pydantic.FilePath, pydantic.NewPath, pydantic.Json, pydantic.Base64Str, pydantic.ImportString),
        *(zoneinfo.ZoneInfo, type[int], dict[tuple[int, int], int], Annotated[Decimal, Field(multiple_of=3)]),
    ],
    ids=lambda annotation: str(annotation)[:40],
)
def test_a_type_that_cannot_be_enforced_is_refused_with_its_field(annotation):
    with pytest.raises(ValueError, match=r"Model\.x has .*, which a constraint cannot enforce"):
        build(pydantic.create_model("Model", x=(annotation, ...)))


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[datetime.date, AFTER, Field(gt=datetime.date(2000, 1, 1))],
        Annotated[float, AFTER, Field(multiple_of=0.1)],
        Annotated[str, pydantic.AfterValidator(int), Field(ge=1)],
        Annotated[int, annotated_types.Predicate(bool)],
        Annotated[int, Field(validation_alias=pydantic.AliasPath("a", 0))],
        Annotated[dict[float, int], Field(min_length=2)],
        pydantic.json_schema.SkipJsonSchema[int],
        set[list[int]],
        re.Pattern[bytes],
        Literal[b"a"],
    ],
    ids=lambda annotation: str(annotation)[:40],
)
def test_a_check_that_cannot_be_enforced_on_a_type_that_can_be_written_warns_with_its_field(annotation):
    with pytest.warns(UserWarning, match=r"Model\.x has .*, which a constraint cannot enforce"):
        build(pydantic.create_model("Model", x=(annotation, ...)))


def test_an_instance_is_not_a_schema():
    with pytest.raises(TypeError, match="a dict, JSON text or a pydantic model class"):
        build(Cat())
