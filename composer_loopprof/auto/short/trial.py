"""Makes a process one of `tune`'s: it applies the fixes, seeds the job, and keeps its losses."""

import random
import sys
from types import ModuleType
from typing import Any

from ...imports import after_import, own_imports
from .fixes import CHANGES, Moment, change_for
from .patches import wrap_on_import
from .plan import Trial


class TrialSetup:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._losses: list[Any] = []
        self._is_scaled = False
        self._called: dict[int, Any] = {}  # the modules of the first step
        self._hook: Any = None
        self._apply(Moment.START)
        random.seed(0)
        after_import(["numpy.random"], lambda module: module.seed(0))
        after_import(["torch"], self._torch_is_imported)
        wrap_on_import("composer_loopprof.profiler:Profiler.__init__", self._construct_profiler)

    def _apply(self, moment: Moment, *arguments: Any) -> None:
        for change in CHANGES.values():  # in the table's order
            for fix in self._trial.fixes:
                if change_for(fix) is change and change.moment is moment:
                    change.apply(fix["value"], *arguments)

    def _torch_is_imported(self, torch: ModuleType) -> None:
        with own_imports():
            from ...hosts.phases.global_patches import GlobalPatches

        torch.manual_seed(0)  # a script that seeds itself does so later
        patches = GlobalPatches(-1, lambda error: None)  # of no thread, so all count as elsewhere
        patches.patch(torch.autograd, "backward", None, self._backward_starts)
        patches.patch(torch.amp.GradScaler, "scale", None, self._scaling_starts)
        after_import(["torch._dynamo.eval_frame"], patches.hide_from)
        self._apply(Moment.TORCH)
        if any(change_for(fix).moment is Moment.MODELS for fix in self._trial.fixes):
            hook = patches.around(lambda module, args: None, print, self._module_starts)
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(hook)

    def _construct_profiler(self, construct: Any, profiler: Any, *args: Any, **kwargs: Any) -> None:
        """Gives every Profiler the default settings and our folder. Only the ending asks for a trace."""
        construct(profiler, folder=self._trial.folder.replace("{", "{{").replace("}", "}}"), trace_streams=[])
        profiler._settings.quiet = True

    def _module_starts(self, args: Any, kwargs: Any) -> None:
        if sys.modules["torch"].is_grad_enabled():
            self._called[id(args[0])] = args[0]

    def _scaling_starts(self, args: Any, kwargs: Any) -> None:
        self._is_scaled = False
        self._backward_starts(args[1:], kwargs)
        self._is_scaled = True

    def _backward_starts(self, args: Any, kwargs: Any) -> None:
        """Keeps a loss where it is. Reading it now would make the host wait for a GPU."""
        if args and isinstance(args[0], sys.modules["torch"].Tensor) and args[0].numel() == 1:
            if not self._is_scaled:
                self._losses.append(args[0].detach().clone())
            self._is_scaled = False

    def losses(self) -> list[float]:
        return [float(loss) for loss in self._losses]

    def first_step_ended(self) -> None:
        self._vary_random_numbers()
        self._apply(Moment.STEP)
        if self._hook:
            self._hook.remove()
            called, self._called = list(self._called.values()), {}
            inner = {id(part) for module in called for part in list(module.modules())[1:]}
            outermost = (module for module in called if id(module) not in inner)
            self._apply(Moment.MODELS, [module for module in outermost if list(module.parameters())])

    def _vary_random_numbers(self) -> None:
        """Lets the baseline's runs differ as much as another random stream, such as a worker's, makes them.

        Each seed comes from its own generator, so ranks that drew alike go on doing so.
        """
        torch, numpy, variant = sys.modules["torch"], sys.modules["numpy"], self._trial.variant
        random.seed(random.getrandbits(30) + variant)
        numpy.random.seed(numpy.random.randint(2**30) + variant)
        torch.manual_seed(int(torch.randint(2**30, (), device="cpu")) + variant)
