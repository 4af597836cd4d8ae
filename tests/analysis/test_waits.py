"""Who waits for whom, from flight recorder entries and from counts, and when a wait is a hang."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from composer_loopprof.analysis.hangs import hang_in, hang_of
from composer_loopprof.analysis.status import RankStatus
from composer_loopprof.analysis.waits import find_blockage
from composer_loopprof.store.communication import Communication, Group, Line, Operation
from composer_loopprof.store.flight_recorder import as_dump, communication_in
from composer_loopprof.store.live import CHECKPOINT, COMPILE, EVALUATION, Heartbeat, Standstill
from composer_loopprof.store.runs import AttemptFile

GROUPS = {"0": ("default_pg", [0, 1, 2, 3]), "1": ("tp", [0, 1]), "2": ("tp", [2, 3]), "3": ("pp", [1, 3])}


def entry(group, name, number, state="scheduled", size=8, p2p=0):
    return {
        "process_group": (group, GROUPS[group][0]),
        "pg_id": int(group),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "p2p_seq_id": p2p,
        "is_p2p": p2p > 0,
        "state": state,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
    }


def done(group, name, number, **more):
    return entry(group, name, number, "completed", **more)


def dump(rank, entries):
    own = {
        name: {"desc": desc, "ranks": str(ranks)} for name, (desc, ranks) in GROUPS.items() if rank in ranks
    }
    return {"version": "2.9", "pg_config": own, "pg_status": {}, "entries": entries}


WAITS, BEFORE = [entry("0", "all_reduce", 5)], [done("0", "all_reduce", 4)]
INCIDENTS = {
    "elsewhere": ([WAITS, WAITS, WAITS, BEFORE], "elsewhere", [3], "Ranks 0-2 wait in all_reduce 5 of group"),
    "no dump": ([WAITS, None, WAITS, WAITS], "unseen", [1], "Rank 1 has left no dump"),
    "few dumps": ([WAITS, BEFORE, None, None], "elsewhere", [1], "Rank 1 has not entered it"),
    "another collective": (
        [[entry("0", "broadcast", 5)], WAITS, WAITS, WAITS],
        *("mismatch", [0], "Rank 0 has entered broadcast 5 of group default_pg instead"),
    ),
    "another size": (
        [WAITS, WAITS, [entry("0", "all_reduce", 5, size=6)], WAITS],
        *("mismatch", [2], "with 6 x Float instead"),
    ),
    "uneven splits are in order": (
        [[entry("0", "all_to_all", 5, size=size)] for size in range(4)],
        *("transfer", [], "the transfer does not finish"),
    ),
    "a kernel that never ends": (
        [WAITS, *[[entry("0", "all_reduce", 5, "started")]] * 3],
        *("device", [0], "its GPU has not begun it"),
    ),
    "a device that has failed": (
        [[entry("0", "all_reduce", 3), entry("0", "all_reduce", 4), *WAITS], *[BEFORE + WAITS] * 3],
        *("device", [0], "Rank 0 has not finished all_reduce 3"),
    ),
    "a broadcast's root may finish alone": (
        [
            [done("1", "broadcast", 7), *WAITS],
            [entry("3", "recv 0<-1", 0, p2p=9), entry("1", "broadcast", 7)],
            WAITS,
            BEFORE,
        ],
        *("elsewhere", [3], "Rank 1 is held up in turn"),
    ),
    "a chain": (
        [
            [entry("1", "all_reduce", 7)],
            [entry("3", "recv 0<-1", 0, p2p=9)],
            [],
            [entry("2", "all_gather", 7)],
        ],
        *(
            "elsewhere",
            [2],
            "Rank 3 waits in all_gather 7 of group tp. Rank 2 has not entered it. Ranks 0-1 are",
        ),
    ),
    "the parts of a finished batch": (
        [WAITS, [entry("3", "send 0->1", 0, p2p=9), done("3", "coalesced", 0, p2p=9)], WAITS, WAITS],
        *("elsewhere", [1], "Rank 1 has not entered it"),
    ),
    "an open send of the rank that stays away": (
        [WAITS, [entry("3", "send 0->1", 0, p2p=9)], WAITS, WAITS],
        *("mismatch", [1], "a send to rank 3 of group pp"),
    ),
    "two groups in the wrong order": (
        [[entry("1", "all_reduce", 7)], WAITS, WAITS, WAITS],
        *("mismatch", [0], "Rank 0 has entered all_reduce 7 of group tp instead"),
    ),
}


@pytest.mark.parametrize("incident", INCIDENTS)
def test_the_cause_of_an_incident(incident):
    entries, subject, missing, words = INCIDENTS[incident]
    ranks = {r: communication_in(as_dump(dump(r, own))) for r, own in enumerate(entries) if own is not None}
    found = hang_in(find_blockage(ranks))
    assert (found.cause.subject, found.row["missing_ranks"]) == (subject, missing) and words in found.text


def test_counts_alone_find_the_rank_that_is_behind_although_the_hosts_run_ahead():
    def counts(tp, entered_tp, entered_world):
        groups = {"0": Group("default_pg", "0-3", entered_world), tp: Group("tp", tp, entered_tp)}
        return Communication(groups)

    ranks = [counts("0-1", 44, 12), counts("0-1", 44, 12), counts("2-3", 44, 12), counts("2-3", 40, 9)]
    ranks[0].pending = [Operation("0", "barrier", 12, is_on_device=True)]  # a later sync
    found = hang_in(find_blockage(dict(enumerate(ranks))))
    assert found.text.startswith("Ranks 0-1 wait in collective 10 of group default_pg. Rank 3 has not")


def rank_status(rank, state, still=None, waits=False, age_s=1.0, **fields):
    groups = {"0": Group("default_pg", "0-1", is_recorded=True)}
    communication = Communication(groups, [Operation("0", "barrier", 5)] * waits) if still else None
    beat = Heartbeat(state="running", standstill=still, communication=communication, **fields)
    return RankStatus(AttemptFile(Path(), SimpleNamespace(rank=rank, world_size=2)), state, beat, age_s)


@pytest.mark.parametrize(
    ("waited_s", "other", "subject"),
    [
        (8, rank_status(1, "stuck", Standstill(8)), None),
        (11, rank_status(1, "stuck", Standstill(11, Line("data.py", 41, "read"))), "elsewhere"),
        (3000, rank_status(1, "running"), None),
        (3000, rank_status(1, "stuck", Standstill(1)), None),  # its stack moves
        *(
            (500, rank_status(1, "stuck", Standstill(500, work=w)), None)
            for w in (COMPILE, CHECKPOINT, EVALUATION)
        ),
        (2000, rank_status(1, "stuck", Standstill(2000, work=CHECKPOINT)), "elsewhere"),
        (30, rank_status(1, "stuck", Standstill(30, is_computing=True)), None),
        (30, rank_status(1, "stuck", Standstill(30), is_starting=True), None),
        (30, rank_status(1, "stuck", Standstill(30), longest_standstill_s=20), None),
        (11, rank_status(1, "silent", age_s=12), "silent"),
        (11, rank_status(1, "gone", age_s=12), "died"),
        (11, rank_status(1, "finished", calls_ended=1), "ended"),
        (11, rank_status(1, "stuck", Standstill(11), waits=True), "transfer"),
    ],
)
def test_when_a_wait_is_a_hang(waited_s, other, subject):
    found = hang_of([rank_status(0, "stuck", Standstill(waited_s), waits=True), other])
    assert (found and found.cause.subject) == subject


@pytest.mark.parametrize(("waited_s", "is_hang"), [(100, False), (598, True)])
def test_a_job_that_ends_while_one_rank_works_hung_only_if_the_wait_timed_out(waited_s, is_hang):
    found = hang_of([rank_status(0, "gone", Standstill(waited_s), waits=True), rank_status(1, "gone")])
    assert bool(found) == is_hang and (not found or "was still at work" in found.text)


def test_an_error_on_one_rank_is_no_hang_of_the_ranks_that_it_takes_along():
    follower = rank_status(0, "failed", Standstill(), waits=True, has_failed_waiting=True)
    assert hang_of([follower, rank_status(1, "failed")]) is None


@pytest.mark.parametrize(("waited_s", "subject"), [(0, "died"), (600, "silent")])
def test_a_rank_has_died_if_its_peer_failed_at_once_however_slowly_that_one_ended(waited_s, subject):
    follower = rank_status(0, "failed", Standstill(waited_s), waits=True, has_failed_waiting=True)
    assert hang_of([follower, rank_status(1, "gone", age_s=waited_s + 15)]).cause.subject == subject
