"""The Python API: each command's options as keyword arguments, and its JSON as a frozen result."""

import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from vllm_tune.commands import check as checking
from vllm_tune.commands import convert as converting
from vllm_tune.commands import diagnose as diagnosing
from vllm_tune.commands import explain as explaining
from vllm_tune.commands import size as sizing

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options")
Result = TypeVar("Result")


def _with_keywords(
    command: Callable[[Options], Result], options: Callable[Keywords, Options]
) -> Callable[Keywords, Result]:
    def call(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
        return command(options(*args, **keywords))

    call.__name__ = call.__qualname__ = command.__name__
    call.__doc__ = command.__doc__
    result = command.__annotations__["return"]
    vars(call)["__signature__"] = inspect.signature(options).replace(return_annotation=result)
    return call


convert = _with_keywords(converting.convert, converting.ConvertOptions)
explain = _with_keywords(explaining.explain, explaining.ExplainOptions)
size = _with_keywords(sizing.size, sizing.SizeOptions)
check = _with_keywords(checking.check, checking.CheckOptions)
diagnose = _with_keywords(diagnosing.diagnose, diagnosing.DiagnoseOptions)
