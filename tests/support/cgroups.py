"""Cgroups that a test writes, in place of the machine's."""

from composer_loopprof.record import cgroups


def plant_cgroups(monkeypatch, folder, membership, files):
    """`membership` is the text of /proc/self/cgroup, and `files` are below the mount."""
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", folder / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", folder)
