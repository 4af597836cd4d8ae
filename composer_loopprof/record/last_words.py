"""The few lines that follow the traceback of a job that ran out of memory."""

import sys

from ..faults import print_harmlessly
from ..store.attempt import Attempt
from ..summary import summarize
from ..views.closing import out_of_memory_words


def explain_lack_of_memory(attempt: Attempt) -> None:
    """Prints the finding from an attempt's record, which must be complete."""
    for finding in summarize(attempt).to_dict()["findings"]:
        if finding["kind"] == "out_of_memory":
            print_harmlessly(out_of_memory_words(finding, attempt.shown_folder), sys.stderr)
