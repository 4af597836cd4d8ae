"""What a trainer's adapter starts from. Between the user's calls, only the calls themselves are shadowed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, ClassVar

from ..record.accounts import PHASE
from ..record.call import Call
from .driver import Driver, Lap
from .seams import require, shadow, timed


class Adapter:
    NAME: ClassVar[str]
    # The methods that bracket a call of the user's, and what else the host must have.
    CALLS: ClassVar[tuple[str, ...]]
    SEAMS: ClassVar[tuple[str, ...]]
    # Whether the host's step is opaque, so that only the user's model and optimizer can split it.
    TAKES_MODEL: ClassVar[bool] = False

    def __init__(self, driver: Driver, host: Any, stream: str | None, model: Any, optimizer: Any) -> None:
        if not self.TAKES_MODEL and (model is not None or optimizer is not None):
            raise ValueError(f"{self.NAME} knows its own model and optimizer; leave these arguments out")
        require(host, *self.CALLS, *self.SEAMS)
        self.driver, self.host, self.stream = driver, host, stream
        self.timeline, self.faults = driver.recorder.timeline, driver.recorder.faults
        self._probed = (model, optimizer)
        # All None, except during a call.
        self._stack: ExitStack | None = None
        self.call: Call | None = None
        self.lap: Lap | None = None
        # The calls that are running, outermost first. The host's callbacks may make further ones.
        self.methods: list[str] = []

    def attach(self, stack: ExitStack) -> None:
        """A trainer has one profiler: an earlier attachment ends, as when a notebook cell runs again."""
        if earlier := getattr(vars(self.host).get(self.CALLS[0]), "attachment", None):
            earlier.close()
        for name in self.CALLS:
            shadow(stack, self.host, name, self._bracket, name)
        vars(self.host)[self.CALLS[0]].attachment = stack

    def hook(self, method: str) -> None:
        """Puts the shadows of one call in place. It, or one of them, calls `start`."""
        raise NotImplementedError

    def _bracket(self, method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            self.methods.append(method)
            stack.callback(self.methods.pop)
            if self._stack is None:
                self._stack = stack
                stack.callback(self._forget_call)
                with self.faults.guard(f"hooking into {self.NAME}"):
                    self.driver.probes.hook(stack, *self._probed)
                    self.hook(method)
            return original(*args, **kwargs)

    def _forget_call(self) -> None:
        self._stack = self.call = self.lap = None

    @property
    def stack(self) -> ExitStack:
        assert self._stack
        return self._stack

    @property
    def is_recording(self) -> bool:
        return self.call is not None and self.timeline.thread == get_ident()

    def start(self, train_stream: str | None, *, resumed: bool = False, device: Any = None) -> None:
        """Records until the call ends. `train_stream` is None if the call only evaluates or predicts."""
        self.call = self.stack.enter_context(
            self.driver.recording(
                self.NAME.lower(), trains=bool(train_stream), resumed=resumed, device=device
            )
        )
        if self.call and train_stream:
            self.call.name_first_stream(train_stream, {})
        self.stack.push(lambda error_type, *_: self.close_lap(is_complete=error_type is None))

    def open_lap(self, name: str, loader: Any, **place: Any) -> None:
        """It follows the one that is open."""
        self.close_lap()
        if self.call and self.is_recording:
            self.lap = Lap(self.driver, self.call, name, loader, **place)

    def close_lap(self, is_complete: bool = True) -> None:
        lap, self.lap = self.lap, None
        if lap:
            lap.close(is_complete)

    @contextmanager
    def inner_laps(self, *normal_flow: type[BaseException]) -> Iterator[None]:
        """The laps that are opened in this block lie inside the current one, and end with the block."""
        outer, self.lap, is_complete = self.lap, None, False
        try:
            yield
            is_complete = True
        except normal_flow:
            is_complete = True
            raise
        finally:
            self.close_lap(is_complete)
            self.lap = outer

    def shadow(self, owner: Any, name: str, replacement: Callable[..., Any], *arguments: Any) -> None:
        shadow(self.stack, owner, name, replacement, *arguments)

    def time(self, owner: Any, name: str, phase: str) -> None:
        shadow(self.stack, owner, name, timed, self.timeline, PHASE[phase])

    def time_callback(self, owner: Any, name: str, event: str) -> None:
        account = self.driver.recorder.accounts.get("callback", name, event, "callbacks")
        shadow(self.stack, owner, event, timed, self.timeline, account)
