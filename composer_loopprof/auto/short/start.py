"""Sets up each Python process of a short run, before the script's first line."""

from types import ModuleType

from ...imports import after_import, own_imports
from . import outside, remote
from .files import FileGuard
from .plan import Plan
from .trial import TrialSetup


def start(plan: Plan) -> None:
    outside.silence_trackers(plan)
    remote.drop_writes()
    outside.skip_file_commands()
    outside.refuse_ray()
    FileGuard(plan).install()
    trial = plan.trial and TrialSetup(plan.trial)

    def add_ending(collectors: ModuleType) -> None:
        with own_imports():
            from .ending import Ending

        collectors.COLLECTORS.append(Ending(plan, trial).collector)

    after_import(["composer_loopprof.record.collectors"], add_ending)
