"""What a case is, and how a report is judged against it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

MARK = "# mistake"


@dataclass(frozen=True)
class Case:
    """`job(profiler, wrong)` trains with the mistake, or as its fixed twin.

    The right answer is a line of the job that ends with MARK. Where the mistake is a setting, it is a finding
    whose kind, subject, evidence or advice has the words `setting`.
    """

    job: Callable
    setting: str | None = None

    @property
    def name(self):
        return self.job.__name__

    def is_mistake(self, file, line):
        source, first = inspect.getsourcelines(self.job)
        marked = [first + offset for offset, text in enumerate(source) if text.rstrip().endswith(MARK)]
        return file == inspect.getsourcefile(self.job) and line in marked

    def is_named_by(self, finding):
        if self.setting:
            return any(self.setting in finding[key] for key in ("kind", "subject", "evidence", "advice"))
        where = finding["where"]
        return where is not None and self.is_mistake(where["file"], where["line"])


class Book(list):
    """A list of cases, to which `@book.case()` adds."""

    def case(self, setting=None):
        return lambda job: self.append(Case(job, setting)) or job
