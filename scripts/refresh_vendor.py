"""Replaces the page's libraries with the released files of the versions below. Needs npm."""

import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

VENDOR = Path(__file__).parents[1] / "composer_loopprof/views/html/vendor"
RELEASES = {
    "d3@7.9.2": ["dist/d3.min.js"],
    "d3-flame-graph@5.0.0": ["dist/d3-flamegraph.umd.min.js"],
    "uplot@1.6.32": ["dist/uPlot.iife.min.js", "dist/uPlot.min.css"],
}


def download(release: str, folder: str) -> Path:
    """npm asks the registry that it is configured for, and checks the archive's integrity."""
    command = ["npm", "pack", "--json", "--ignore-scripts", release]
    listing = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    return Path(folder, json.loads(listing)[0]["filename"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder, "vendor")
        for release, files in RELEASES.items():
            target = fresh / release.rpartition("@")[0]
            target.mkdir(parents=True)
            with tarfile.open(download(release, folder)) as archive:
                for name in ("LICENSE", *files):
                    (target / Path(name).name).write_bytes(archive.extractfile(f"package/{name}").read())
        shutil.rmtree(VENDOR, ignore_errors=True)
        shutil.copytree(fresh, VENDOR)


if __name__ == "__main__":
    main()
