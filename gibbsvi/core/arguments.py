"""A function whose optional arguments are declared once, as the fields of a dataclass."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

Fields = ParamSpec("Fields")
Result = TypeVar("Result")


def takes(
    declared: Callable[Fields, Any],
) -> Callable[[Callable[..., Result]], Callable[Concatenate[Any, Fields], Result]]:
    """Offer function(subject, settings) as function(subject, *fields), with the fields' help."""

    build: Any = declared

    def decorate(function: Any) -> Any:
        own, fields = inspect.signature(function), inspect.signature(declared).parameters
        subject = next(iter(own.parameters.values()))
        signature = own.replace(parameters=[subject, *fields.values()])

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                given = signature.bind(*arguments, **keywords).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(given.pop(subject.name), build(**given))

        text = "\n\n".join(inspect.getdoc(part) or "" for part in (function, declared))
        call.__signature__, call.__doc__ = signature, text  # type: ignore[attr-defined]
        return call

    return decorate
