"""Gives the reference the constructors of classes such as `Beam`, which become dataclasses only when they are run."""

import dataclasses
import inspect

import griffe


class Signatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **unused: object) -> None:
        for name in pkg["decode"].exports:
            documented, real = pkg["decode"][name].final_target, griffe.dynamic_import(f"jaxgen.decode.{name}")
            if not dataclasses.is_dataclass(real):
                continue
            parameters = inspect.signature(real.__init__).parameters.values()
            if not any(parameter.name.startswith("_") for parameter in parameters):
                constructor = griffe.Function("__init__", parameters=griffe.Parameters(*map(_described, parameters)))
                documented.set_member("__init__", constructor)


def _described(parameter: inspect.Parameter) -> griffe.Parameter:
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=griffe.ParameterKind[parameter.kind.name.lower()], default=default)
