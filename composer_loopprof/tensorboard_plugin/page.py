"""One run's page as the tab serves it: its content, its job's state, and its traces."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..analysis.hangs import hang_of
from ..analysis.results import Analysis
from ..analysis.sections.run import run_name
from ..analysis.status import RankStatus, job_state, launch_statuses
from ..store.chunks import ChunkCache
from ..store.folder import RunFolder
from ..store.names import is_inside, is_url
from ..store.runs import Run
from ..summary import analyse, analyse_in, failed
from ..traces.folder import traces_in
from ..views.html.data import packed, page_data
from ..views.html.traces import TraceLink, Unreadable, refusal, trace_links


class Page:
    """Reads a run. What cannot be shown becomes a notice, and the pickers still get their choices.

    A run is chosen by when it `started`, since its number changes when an earlier one is deleted.
    """

    def __init__(
        self, log_folder: str, cache: ChunkCache, folder: str, started: str, rank: int | None, version: str
    ) -> None:
        self.version = version
        self._log_folder, self._is_remote = Path(log_folder), is_url(folder)
        self._choices: dict[str, list[Any]] = {"runs": [], "ranks": []}
        try:
            analysis = self._analyse(folder, started, rank, cache)
        except Exception as error:
            analysis = failed(error)
        cycles = trace_links(analysis.report, log_folder)
        self.content = packed({**page_data(analysis, cycles), "version": version, "choices": self._choices})
        self._cycles = {cycle.id: cycle for cycle in cycles}
        self._statuses, self.error = analysis.statuses, analysis.report.get("error")

    def _analyse(self, folder: str, started: str, rank: int | None, cache: ChunkCache) -> Analysis:
        if reason := refusal(folder):
            raise ValueError(reason)
        if not started and any(traces_in(Path(folder))):
            analysis = analyse(folder, None, rank)
            self._choices["ranks"] = analysis.report["trace"]["ranks"]
            return analysis
        opened = RunFolder(folder, cache=cache)
        self._choices["runs"] = [{**run_name(opened.runs, run), "key": _key(run)} for run in opened.runs]
        chosen = {_key(run): run for run in opened.runs}.get(started) if started else opened.run()
        if chosen is None:
            raise ValueError("The folder does not have the chosen run any more.")
        self._choices["ranks"] = list(chosen.by_rank())
        return analyse_in(opened, chosen, rank)

    def statuses(self) -> list[RankStatus]:
        """Reads where the ranks are now. A job that hangs or dies may write nothing more to its record."""
        return self._statuses if self._is_remote else launch_statuses([one.attempt for one in self._statuses])

    def new_state(self) -> str | None:
        """Gives the job's state, if it is no longer the one that the content was made in."""
        then, now = (
            f"{job_state(one)}{' hang' * bool(hang_of(one))}" for one in (self._statuses, self.statuses())
        )
        return None if now == then else now

    def _cycle(self, key: str) -> TraceLink:
        cycle = self._cycles.get(key)
        # Checked again, because a link may have taken the file's place since the page was made.
        if not (cycle and cycle.path and cycle.path.exists() and is_inside(cycle.path, self._log_folder)):
            raise FileNotFoundError("The run folder does not have that trace any more.")
        return cycle

    def drawing(self, key: str) -> bytes:
        try:
            return packed(self._cycle(key).read()[0])
        except (Unreadable, FileNotFoundError) as error:
            return packed({"absence": str(error)})

    def trace(self, key: str) -> bytes:
        try:
            return packed(self._cycle(key).read()[1])
        except Unreadable as error:
            raise FileNotFoundError(error) from None


def _key(run: Run) -> str:
    return datetime.fromtimestamp(run.started, timezone.utc).strftime("%Y%m%dT%H%M%S%f")
