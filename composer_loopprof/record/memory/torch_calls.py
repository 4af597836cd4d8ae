"""Learning that the job is about to call one of torch's compiled functions."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ...stand_ins import drop_frame, stand_in_for


def before_calls(stack: ExitStack, name: str, listener: Callable[[], None]) -> None:
    """Calls `listener` before each call of `torch._C.<name>`, if torch has that, until the stack closes."""
    if (original := getattr(torch._C, name, None)) is None:
        return

    @stand_in_for(original)
    def tell_and_call(*args: Any, **kwargs: Any) -> Any:
        listener()
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_frame(error)
            raise

    def undo() -> None:
        if getattr(torch._C, name) is tell_and_call:
            setattr(torch._C, name, original)

    setattr(torch._C, name, tell_and_call)
    stack.callback(undo)
