"""Runs a guide's commands in an empty folder, and puts their output into it. The default is slow-line.md."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent

EXAMPLES = Path(__file__).resolve().parent
GUIDE = EXAMPLES.parent / "docs" / (sys.argv[1] if sys.argv[1:] else "slow-line.md")


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("examples", "yamls"):
            Path(folder, name).symlink_to(EXAMPLES.parent / name)

        def rerun(block):
            output = subprocess.check_output(block[1], shell=True, cwd=folder, text=True)
            return f"```console\n$ {block[1]}\n{dedent(output).strip()}\n```"

        GUIDE.write_text(
            re.sub(r"```console\n\$ ([^\n]*)\n.*?```", rerun, GUIDE.read_text(), flags=re.DOTALL)
        )


if __name__ == "__main__":
    main()
