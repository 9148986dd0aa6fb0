"""A Griffe extension for functions whose arguments come from declared settings.

The source of `simulate` does not spell out its arguments, so the reference imports the function.
"""

import inspect
import re

import griffe


class Declared(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if not any(each.callable_path.endswith(".declared_by") for each in func.decorators):
            return
        function = griffe.dynamic_import(func.path)
        func.docstring.value = function.__doc__
        func.parameters = griffe.Parameters(
            *map(_parameter, inspect.signature(function).parameters.values())
        )


def _parameter(parameter):
    default = getattr(parameter.default, "__name__", repr(parameter.default))
    return griffe.Parameter(
        parameter.name,
        # Write `Sequence[str]`, without the modules that define the types.
        annotation=re.sub(r"(\w+\.)+", "", inspect.formatannotation(parameter.annotation)),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else default,
    )
