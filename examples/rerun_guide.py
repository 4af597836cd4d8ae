"""Runs the commands of docs/slow-input.md in an empty folder, and puts their output into the page."""

import re
import subprocess
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
GUIDE = EXAMPLES.parent / "docs" / "slow-input.md"


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "examples").symlink_to(EXAMPLES)

        def rerun(block):
            output = subprocess.check_output(block[1], shell=True, cwd=folder, text=True)
            return f"```console\n$ {block[1]}\n{output.strip()}\n```"

        GUIDE.write_text(
            re.sub(r"```console\n\$ ([^\n]*)\n.*?```", rerun, GUIDE.read_text(), flags=re.DOTALL)
        )


if __name__ == "__main__":
    main()
