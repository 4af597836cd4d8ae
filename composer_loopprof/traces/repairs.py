"""Changes that make torch-tb-profiler's numbers right for the traces that torch writes today."""

from .nesting import tracks, with_ancestors
from .trace_file import DEVICE_WORK, LAUNCHES, Event, Trace, launch_finder, raw

STEP = "ProfilerStep#"
_COMMS = "record_param_comms"


def repair(trace: Trace) -> None:
    trace.events = [event for event in trace.events if not _misleads(event)]
    launches = [event for event in trace.events if event.cat in LAUNCHES]
    # Once the viewer can follow launches, it hides a last step that made none. The step count comes first.
    if launches and _last_step_launches(trace.events, launches):
        for event in launches:
            event.cat = "runtime"
    _link_collectives_to_kernels(trace.events)


def _misleads(event: Event) -> bool:
    is_second_step = event.cat == "gpu_user_annotation" and event.name.startswith(STEP)
    # speedscope refuses a file that has the session's own span.
    return is_second_step or event.cat == "Trace" or not event.name


def _last_step_launches(events: list[Event], launches: list[Event]) -> bool:
    steps = sorted((event.start, event.end) for event in events if event.name.startswith(STEP))
    if len(steps) < 2:
        return True
    start, end = steps[-1]
    launch_of = launch_finder(launch for launch in launches if start <= launch.start <= end)
    return any(launch_of(event) for event in events if event.cat in DEVICE_WORK)


def _link_collectives_to_kernels(events: list[Event]) -> None:
    """A collective's kernel has the id of `record_param_comms`; the viewer looks for it on `nccl:*`."""
    collectives = (
        event
        for event in events
        if event.name == _COMMS or (event.name.startswith("nccl:") and event.cat == "user_annotation")
    )
    for track in tracks(collectives).values():
        for event, ancestors in with_ancestors(track):
            if event.name != _COMMS and ancestors and ancestors[-1].name == _COMMS:
                event.args = raw({**event.arguments(), "External id": ancestors[-1].ids().external})
