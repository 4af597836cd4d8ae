"""A section's table reaches the text, the CSV and the page, with no code in any of them."""

import csv
import io

import pytest

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.analysis import sections
from composer_loopprof.analysis.modules import costliest
from composer_loopprof.analysis.tables import Column, Table
from composer_loopprof.text import call_name, line_name, module_name
from tests.views.page.reading import page_of


@pytest.mark.parametrize("stream", ["train", None])
def test_each_view_shows_a_sections_table(monkeypatch, stream):
    columns = [
        Column("shard", "name"),
        Column("time", "read_s", "seconds"),
        Column("cached", "hits", "share"),
    ]
    rows = [
        {"name": f"={size}.tar", "read_s": size / 10, "hits": 0.5 if size % 2 else None} for size in range(7)
    ]
    kinds = {"shard": {"name": "name", "total_s": "read_s"}}
    table = Table("Shards", stream, columns, rows, "read_s", kinds, "Each is read once.")
    monkeypatch.setattr(sections, "TABLES", [lambda report: [table]])
    summary = load(write_run("run", steps=50))
    text = " ".join(str(summary).split())
    assert "shard time cached =2.tar 200 ms - =3.tar 300 ms 50.0%" in text
    assert "=6.tar 600 ms - and 2 more Each is read once." in text
    lines = [line for line in csv.DictReader(io.StringIO(summary.to_csv())) if line["kind"] == "shard"]
    assert [(one["stream"], one["name"], float(one["total_s"])) for one in lines] == [
        (stream or "", f"'{row['name']}", row["read_s"]) for row in rows
    ]
    [shown] = page_of(summary.to_html())["streams"][0]["tables"]
    assert (shown["title"], shown["rows"]) == ("Shards", rows)


def test_a_loss_that_calls_the_model_keeps_only_its_own_share():
    times = [("", "Sequential", 10), ("0", "Linear", 6), ("1", "GELU", 1), ("PairLoss", "PairLoss", 10)]
    modules = [
        {"name": name, "type": kind, "forward_s": time, "backward_s": 2 * time, "flops": None}
        for name, kind, time in times
    ]
    shares = {row.name: share for row, share in costliest(modules, 8)}
    assert shares == pytest.approx({"0": 0.6, "PairLoss": 0.3, "1": 0.1})


def test_sentences_name_layers_lines_and_methods_in_words():
    names = [module_name(name) for name in ("*", "3", "blocks.*", "blocks.*.mlp", "")]
    assert names == ["the model's layers", "layer 3", "the layers of blocks", "blocks.*.mlp", ""]
    assert [line_name("a.py", 7, function) for function in ("<module>", "log")] == ["a.py:7", "a.py:7 in log"]
    assert [call_name(call) for call in (".pow", "torch.pow")] == ["the method pow()", "torch.pow"]
