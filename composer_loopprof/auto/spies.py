"""Functions that torch calls in place of its own, or as hooks, and that torch.compile does not see.

Where the compiler traces one, it only calls the original. Where one really runs inside compiled code, as
after a graph break, the compiler leaves its frame alone, and is switched off for our part of the work.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_dynamo_compiling

# Is called with the result when a call ends, or with the exception that ended it.
Ending = Callable[[Any], object]


class Spies:
    """Makes such functions. They tell only of this process's main thread, and `failed` gets our errors."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed = failed
        self.thread: int | None = threading.main_thread().ident
        self.patches = ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        if self.thread is not None:
            self.thread = threading.get_ident()

    def close(self) -> None:
        """Undoes the patches. Those that someone else holds or has wrapped stay, and do nothing."""
        self.thread = None
        self.patches.close()

    def tell(self, listener: Callable[..., Any], /, *args: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return listener(*args)
        except Exception as error:
            self._failed(error)
            return None
        finally:
            set_eval_frame(compiler)

    def hook(self, listener: Callable[..., Any]) -> Callable[..., None]:
        """Returns a hook that passes on its caller's frame and its arguments, and changes nothing."""

        def hook(*args: Any) -> None:
            if not is_dynamo_compiling() and self.thread == threading.get_ident():
                self.tell(listener, sys._getframe(1), *args)

        return hook

    def around(
        self, original: Any, begins: Callable[..., Ending | None], elsewhere: Callable[..., Any] | None = None
    ) -> Any:
        """Returns a stand-in that calls `begins(args, kwargs)`, the original, and what `begins` gave.

        On other threads, `elsewhere` takes the place of `begins`.
        """

        @functools.wraps(original)
        def spy(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            listener = begins if self.thread == threading.get_ident() else self.thread and elsewhere
            ends = self.tell(listener, args, kwargs) if listener else None
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if ends:
                    self.tell(ends, error)
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without us
                raise
            if ends:
                self.tell(ends, result)
            return result

        return spy

    def replace(self, owner: Any, name: str, replacement: Any, stack: ExitStack | None = None) -> None:
        """Replaces an attribute of a class or a module, until the stack closes."""
        original = vars(owner)[name]
        setattr(owner, name, replacement)

        def restore() -> None:
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        (stack or self.patches).callback(restore)

    def patch(self, owner: Any, name: str, *listeners: Any, stack: ExitStack | None = None) -> None:
        """Replaces a function with its stand-in. The listeners are those of `around`."""
        self.replace(owner, name, self.around(vars(owner)[name], *listeners), stack)

    def hide_from(self, eval_frame: ModuleType) -> None:
        """Keeps the compiler from taking one of these frames for a function to compile."""
        for function in (Spies.tell, self.hook(print), self.around(print, print)):
            eval_frame.skip_code(function.__code__)
