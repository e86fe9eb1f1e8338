"""What passing one keyword does to a shape, for the keywords that bring no alternatives."""

from jaxgen._core.json import Json
from jaxgen.constraints._formats import INTEGER_FORMATS, string_format
from jaxgen.constraints._keywords import ABOUT, LOWER_BOUNDS, SIZES, UPPER_BOUNDS
from jaxgen.constraints._schema import Others, Schema
from jaxgen.constraints._shape import Shape, both, kind_of


def mentioned_by(keyword: str, value: Json) -> set[str]:
    """The kinds of value that a keyword shows the schema to be about."""
    match keyword:
        case "type":
            return {"number" if name == "integer" else name for name in value}
        case "enum":
            return set(map(kind_of, value[0]))
        case "format":
            return {"number" if value in INTEGER_FORMATS else "string"}
    return {ABOUT[keyword]} if keyword in ABOUT else set()


def narrowed(shape: Shape, schema: Schema, keyword: str, value: Json) -> Shape | None:
    if keyword == "type":
        if shape.kind == "number" and "integer" in value and "number" not in value:
            return None if shape.whole is False else shape._replace(whole=True)
        return shape if shape.kind in value else None
    if shape.kind not in mentioned_by(keyword, value):
        return shape
    if keyword in LOWER_BOUNDS:
        return shape._replace(low=max(shape.low, value))
    if keyword in UPPER_BOUNDS:
        return shape._replace(high=min(shape.high, value))
    if keyword in SIZES:
        return sized(shape, least=value) if keyword.startswith("min") else sized(shape, most=value)
    match keyword:
        case "multipleOf":
            return shape._replace(steps=(*shape.steps, value))
        case "format" if value in INTEGER_FORMATS:
            least, most = INTEGER_FORMATS[value]
            bounded = shape._replace(low=max(shape.low, (least, 0)), high=min(shape.high, (most, 0)))
            return narrowed(bounded, schema, "type", {"integer"})
        case "format":
            language, longest = string_format(value)
            return sized(shape._replace(inside=(*shape.inside, language)), most=longest)
        case "pattern":
            pattern, longest = value.uncounted()
            return sized(shape._replace(inside=(*shape.inside, pattern.sure)), most=longest)
        case "prefixItems":
            return shape.with_items(0, [item.terms() for item in value])
        case "items":
            return shape.with_items(value[0], [], value[1].terms())
        case "unevaluatedItems":
            return _unevaluated_items(shape, schema, value)
        case "contains":
            return shape._replace(contains=(*shape.contains, value))
        case "uniqueItems":
            return shape._replace(unique_at=schema.path)
        case "properties":
            listed = tuple((name, member.terms()) for name, member in value.items())
            return shape._replace(properties=shape.properties + listed, lists_names=True)
        case "patternProperties":
            return shape._replace(patterned=shape.patterned + value, lists_names=True)
        case "additionalProperties":
            return shape._replace(others=(*shape.others, value))
        case "unevaluatedProperties":
            return _unevaluated_properties(shape, schema, value)
        case "propertyNames":
            return shape._replace(names=both(shape.names, value.terms()))
    assert keyword in ("required", "discriminator")
    return shape.requiring(*value)


def sized(shape: Shape, least: int = 0, most: float = float("inf")) -> Shape:
    return shape._replace(least=max(shape.least, least), most=min(shape.most, most))


# What only an alternative evaluates is taken for unevaluated, which asks more of it than the schema does.


def _unevaluated_items(shape: Shape, schema: Schema, rest: Schema) -> Shape:
    parts = [assertion for _, assertion in schema.with_parts() if assertion.is_binding]
    if any(keyword == "items" and value[0] == 0 for keyword, value, _ in parts):
        return shape
    evaluated = max((len(value) for keyword, value, _ in parts if keyword == "prefixItems"), default=0)
    return shape.with_items(evaluated, [], rest.terms())


def _unevaluated_properties(shape: Shape, schema: Schema, rest: Schema) -> Shape:
    parts = [assertion for _, assertion in schema.with_parts() if assertion.is_binding]
    if any(keyword == "additionalProperties" for keyword, _, _ in parts):
        return shape
    names = frozenset(name for keyword, value, _ in parts if keyword == "properties" for name in value)
    patterns = tuple(one for keyword, value, _ in parts if keyword == "patternProperties" for one, _ in value)
    return shape._replace(others=(*shape.others, Others(names, patterns, rest)))
