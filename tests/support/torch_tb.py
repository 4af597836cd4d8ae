"""torch-tb-profiler, read through its routes."""

from .processes import wait_for

ROUTES = "data/plugin/pytorch_profiler"


def loaded_runs(server, count):
    def runs():
        reply = server.get(f"{ROUTES}/runs")
        return not reply["loading"] and len(reply["runs"]) >= count and reply["runs"]

    return wait_for(runs)


def view(server, route, run, name="Overview", **query):
    worker = server.get(f"{ROUTES}/workers", run=run, view=name)[0]
    spans = server.get(f"{ROUTES}/spans", run=run, worker=worker)
    query |= {"span": spans[0]} if spans else {}
    return server.get(f"{ROUTES}/{route}", run=run, worker=worker, **query)


def overview(server, run):
    page = view(server, "overview", run)
    return {
        "steps": [int(row[0]) for row in page["steps"]["rows"]],
        "shares": {part["name"]: part["extra"] for part in page["performance"][0]["children"]},
    }
