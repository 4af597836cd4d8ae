import shutil

import pytest
from playwright.sync_api import expect

from tests.conftest import Clock

from . import runs

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """A run folder that no test changes."""
    folder = tmp_path_factory.mktemp("page") / "trained"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("composer_loopprof.record.clock.now", clock := Clock())
        patch.setenv("RUN_NAME", runs.RUN)
        runs.train(folder, clock)
    return folder


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "logs/copied")


@pytest.fixture
def html_of(loopprof):
    def report(folder, *options):
        status, html, _ = loopprof("report", folder, "--format=html", *options)
        assert status == 0
        return html

    return report
