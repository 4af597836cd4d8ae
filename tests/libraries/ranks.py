"""What a job of two ranks must have recorded."""

from composer_loopprof.summary import analyse


def check_ranks(*, steps, samples, pauses):
    """`pauses` are the seconds that each step sleeps in a phase. Returns rank 0's report."""
    for rank in (1, 0):
        analysis = analyse("run", None, rank)
        report, (stream,) = analysis.report, analysis.streams
        run, phases = report["run"], report["streams"]["train"]["phases"]
        assert (run["ranks"], run["world_size"], run["machine"]["local_world_size"]) == ([0, 1], 2, 2)
        assert (report["state"], report["warnings"], report["other_runs"]) == ("finished", [], [])
        assert report["streams"]["train"]["steps"] == steps
        assert list(stream.quantity("samples")[stream.is_step]) == [samples] * steps
        for phase, seconds in pauses.items():
            assert phases[phase]["total_s"] >= steps * seconds, phase
    return report
