"""Shows signatures in the reference as a caller sees them, where the source reads otherwise."""

from typing import Any

import griffe


class Signatures(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Show no private name as a default, and none of the overloads for type checkers."""
        func.overloads = None
        for parameter in func.parameters:
            default = parameter.default
            if str(default).startswith("_"):
                parameter.default = "..."
            elif str(default).startswith("DEFAULT_") and "tfenv." in default.canonical_path:
                parameter.default = func.modules_collection[default.canonical_path].value

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Give the calls of `Env.aio`, which are made at run time, the signatures of the Env's."""
        aio = pkg["_aio.facade.AsyncEnv"]
        aio.docstring = None
        for name, attribute in aio.attributes.items():
            if str(attribute.value).startswith("_awaitable("):
                method = pkg["env.Env"][name]
                summary = griffe.Docstring(method.docstring.value.partition("\n\n")[0])
                call = griffe.Function(
                    name, parameters=method.parameters, docstring=summary, lineno=attribute.lineno
                )
                call.labels.add("async")
                aio.set_member(name, call)
