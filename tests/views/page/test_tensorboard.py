"""The tab, in a real TensorBoard."""

import gzip
import json
import shutil
import subprocess
import sys
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import expect
from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from composer_loopprof.tensorboard_plugin.tab import LoopprofPlugin
from tests.support.processes import wait_for
from tests.support.traces import trace_paths

from . import runs
from .reading import column, drag, painted, press

ROUTES = "data/plugin/loopprof"


def fetch(board, route, **query):
    try:
        with build_opener(ProxyHandler({})).open(f"{board.url}/{ROUTES}/{route}?{urlencode(query)}") as reply:
            return reply.status, reply.read()
    except HTTPError as error:
        return error.code, error.read()


def unpacked(content):
    return json.loads(gzip.decompress(content))


def test_it_stands_beside_torchs_own_tab(board):
    assert wait_for(lambda: board.get("data/plugins_listing")["pytorch_profiler"]["enabled"])
    assert board.get("data/plugins_listing")["loopprof"]["enabled"]


def test_it_draws_sorts_zooms_and_downloads(board_tab, choose, trained):
    page = choose("a/<b>trained")
    expect(page.locator("h1")).to_have_text(runs.RUN)
    assert painted(page, "steps", "data") > 0.1
    drag(board_tab, page, "steps", 0.105, 0.495)
    expect(page.locator("#steps .note").first).to_contain_text("24 of 60 steps")
    press(page, "tables", "Callbacks")
    press(page, "tables", "Total")
    assert column(page) == ["quick", runs.CALLBACK]
    press(page, "flame", "Operators")
    expect(page.locator('#flame g[name^="aten::addmm"]').first).to_be_attached()
    with board_tab.expect_download() as download:
        press(page, "timeline", "Download trace")
    assert gzip.decompress(download.value.path().read_bytes()) == trace_paths(trained)[1].read_bytes()


def test_an_unchanged_run_is_not_sent_again(board):
    version = unpacked(fetch(board, "page", folder="ranks/0")[1])["version"]
    assert fetch(board, "page", folder="ranks/0", unless=version) == (204, b"")


def test_no_route_takes_a_path(board, trained):
    outside = shutil.copytree(trained, board.logs.parent / "private")
    (board.logs / "link").symlink_to(outside)
    cycle = unpacked(fetch(board, "page", folder="a/<b>trained")[1])["cycles"][0]
    assert fetch(board, "trace", folder="a/<b>trained", id=cycle["id"])[0] == 200
    for folder in (outside, "../private", "a/../../private", "link", outside.as_uri(), "", "\0"):
        for route in ("page", "cycle", "trace"):
            assert fetch(board, route, folder=folder, id=cycle["id"])[0] == 404
    for path in (trace_paths(outside)[0], cycle["file"], "../../../private"):
        assert fetch(board, "trace", folder="a/<b>trained", id=path)[0] == 404
    assert fetch(board, "../../../../private")[0] == 404


def routes(logdir):
    """A new plugin's routes, which know nothing yet of the folder."""
    applications = LoopprofPlugin(TBContext(logdir=str(logdir))).get_plugin_apps()
    return lambda route, **query: Client(applications[f"/{route}"]).get(query_string=query)


def test_links_to_folders_are_not_followed(copied, trained):
    (copied.parent / "link").symlink_to(trained)
    (copied.parent / "half").mkdir()
    (copied.parent / "half/loopprof").symlink_to(trained / "loopprof")
    assert routes(copied.parent)("folders").json == ["copied"]


def test_notes_do_not_lead_out_of_the_folder(copied, trained):
    outside = trace_paths(trained)[0]
    (copied / "link.json").symlink_to(outside)
    shutil.copy(outside, copied.parents[1] / "private.json")
    runs.point_notes_at(copied, outside, "../../private.json", "link.json")
    get = routes(copied.parent)
    cycles = unpacked(get("page", folder="copied").data)["cycles"]
    assert len(cycles) == 3
    for cycle in cycles:
        assert get("trace", folder="copied", id=cycle["id"]).status_code == 404
        assert list(unpacked(get("cycle", folder="copied", id=cycle["id"]).data)) == ["absence"]


def test_a_trace_that_became_a_link_is_not_served(copied, trained):
    get = routes(copied)
    cycle = unpacked(get("page", folder=".").data)["cycles"][0]
    (copied / cycle["file"]).unlink()
    (copied / cycle["file"]).symlink_to(trained / cycle["file"])
    assert get("trace", folder=".", id=cycle["id"]).status_code == 404


def test_a_linked_record_is_not_read(copied):
    [record] = copied.glob("loopprof/*.record")
    record.symlink_to(record.rename(copied.parents[1] / "private.record"))
    page = unpacked(routes(copied)("page", folder=".").data)
    assert (page["run"], page["streams"]) == (None, [])
    assert "link out of the run folder" in page["notices"][0]


def test_what_cannot_be_shown_is_a_notice(copied):
    def notices(**query):
        return unpacked(routes(copied)("page", folder=".", **query).data)["notices"]

    assert "no record of rank 3" in notices(rank=3)[0]
    next(copied.glob("loopprof/*.record")).write_text("something else")
    assert "is damaged" in notices()[0]


def test_a_url_is_one_run_folder(trained):
    get = routes(trained.as_uri())
    assert get("folders").json == ["."]
    assert unpacked(get("page", folder=".").data)["streams"][0]["steps"] == 60


@pytest.mark.parametrize("logdir", [None, ""])
def test_without_a_log_folder_it_is_inactive(logdir):
    assert not LoopprofPlugin(TBContext(logdir=logdir)).is_active()


def test_it_starts_without_torch_or_the_rest_of_the_package(trained):
    script = f"""
import sys
from composer_loopprof.tensorboard_plugin.tab import LoopprofPlugin, TBContext
plugin = LoopprofPlugin(TBContext(logdir={str(trained)!r}))
plugin.get_plugin_apps()
ours = sorted(name.partition(".")[2] for name in sys.modules if name.startswith("composer_loopprof."))
assert ours == ["imports", "tensorboard_plugin", "tensorboard_plugin.tab"]
assert plugin._log_folder.run_folders() and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
