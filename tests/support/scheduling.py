"""Shares out the tests, so that costly fixtures are made once and the workers end together."""

from xdist.scheduler import LoadFileScheduling

# Each has a server or a browser for all its files, which a worker would start anew whenever it came back.
_WHOLE_FOLDERS = ("tests/auto/", "tests/views/page/")
_SLOWEST_FIRST = (*_WHOLE_FOLDERS, "tests/under_composer/", "tests/hosts/", "tests/tracing/", "tests/record/")
_QUICKEST = ("tests/analysis/", "tests/cli/", "tests/traces/")


class ByFileOrFolder(LoadFileScheduling):
    def _split_scope(self, nodeid):
        whole = (folder for folder in _WHOLE_FOLDERS if nodeid.startswith(folder))
        return next(whole, super()._split_scope(nodeid))


def place_in_line(item):
    """A key that sorts the slow folders to the front, and leaves quick files to even out the end."""
    return [not item.nodeid.startswith(folder) for folder in _SLOWEST_FIRST], item.nodeid.startswith(
        _QUICKEST
    )
