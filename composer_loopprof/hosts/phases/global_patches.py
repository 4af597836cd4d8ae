"""Functions that torch calls in place of its own, or as hooks, and that torch.compile does not see.

Where the compiler traces one, it only calls the original. Where one really runs inside compiled code, as
after a graph break, the compiler leaves its frame alone, and is switched off for our part of the work.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_dynamo_compiling

from ...imports import after_import
from ...stand_ins import drop_frame, stand_in_for

# Is called with the result when a call ends, or with the exception that ended it.
OnReturn = Callable[[Any], object]
# Puts a replacement in place, or the original.
Switch = Callable[[bool], None]


class GlobalPatches:
    """Makes and undoes such functions. They report only `thread`'s calls, and `failed` gets our errors."""

    def __init__(self, thread: int | None, failed: Callable[[Exception], None]) -> None:
        self.thread, self._failed = thread, failed
        self.undo = ExitStack()
        self.listening = 0  # how many of our functions are running, on all threads

    def close(self) -> None:
        """Undoes the patches. Those that someone else holds or has wrapped stay, and do nothing."""
        self.thread = None
        self.undo.close()

    def tell(self, listener: Callable[..., Any], /, *args: Any) -> Any:
        """Calls a function of ours, with the compiler switched off and its errors kept from the job."""
        compiler = set_eval_frame(None)
        self.listening += 1
        try:
            return listener(*args)
        except Exception as error:
            self._failed(error)
            return None
        finally:
            self.listening -= 1
            set_eval_frame(compiler)

    def after_import(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Has a library's module patched, now or once the job imports it."""
        self.undo.callback(after_import([name], functools.partial(self.tell, patch)))

    def hook(
        self, listener: Callable[..., Any], elsewhere: Callable[..., Any] | None = None
    ) -> Callable[..., None]:
        """Returns a hook that passes on its caller's frame and its arguments, and changes nothing.

        On other threads, `elsewhere` gets the arguments first. It may take over the watch for its thread.
        """

        def hook(*args: Any) -> None:
            if is_dynamo_compiling():
                return
            if elsewhere and self.thread not in (threading.get_ident(), None):
                self.tell(elsewhere, *args)
            if self.thread == threading.get_ident():
                self.tell(listener, sys._getframe(1), *args)

        return hook

    def around(
        self,
        original: Any,
        begins: Callable[..., OnReturn | None],
        elsewhere: Callable[..., Any] | None = None,
    ) -> Any:
        """Returns a stand-in that calls `begins(args, kwargs)`, the original, and what `begins` gave.

        On other threads, `elsewhere` takes the place of `begins`, unless it takes over the watch.
        """

        @stand_in_for(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            thread, ends = threading.get_ident(), None
            if elsewhere and self.thread not in (thread, None):
                ends = self.tell(elsewhere, args, kwargs)
            if is_watched := self.thread == thread:
                ends = self.tell(begins, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if ends and (not is_watched or self.thread in (thread, None)):
                    self.tell(ends, error)
                drop_frame(error)
                raise
            if ends and (not is_watched or self.thread in (thread, None)):
                self.tell(ends, result)
            return result

        return stand_in

    def replace(self, owner: Any, name: str, replacement: Any) -> Switch:
        """Replaces an attribute of a class or a module, until `close`."""
        original = vars(owner)[name]

        def switch(is_on: bool) -> None:
            if vars(owner).get(name) is (original if is_on else replacement):
                setattr(owner, name, replacement if is_on else original)

        switch(True)
        self.undo.callback(switch, False)
        return switch

    def patch(self, owner: Any, name: str, *listeners: Any) -> Switch:
        """Replaces a function with its stand-in. The listeners are those of `around`."""
        return self.replace(owner, name, self.around(vars(owner)[name], *listeners))

    def hide_from(self, eval_frame: ModuleType) -> None:
        """Keeps the compiler from taking one of these frames for a function to compile."""
        for function in (GlobalPatches.tell, drop_frame, self.hook(print), self.around(print, print)):
            eval_frame.skip_code(function.__code__)
