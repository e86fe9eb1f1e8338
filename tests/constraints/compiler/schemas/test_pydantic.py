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

import pydantic
import pytest
from pydantic import Field
from support.constrained import accepted, samples
from support.constrained import schema_constraint as build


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
    "Literal": (Literal[1, "a", None], 1),
}


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Possible:FutureWarning")
@pytest.mark.parametrize("name", TYPES)
def test_built_in_types(name):
    annotation, value = TYPES[name]
    model = pydantic.create_model("Model", x=(annotation, ...))
    constraint, own = build(model), model(x=value).model_dump_json()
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


def test_an_instance_is_not_a_schema():
    with pytest.raises(TypeError, match="a dict, JSON text or a pydantic model class"):
        build(Cat())
