"""`train` from scratch on a quiet machine and beside a program that keeps one core busy, with the
command's own wait for threads and with OpenMP's usual one."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import describe_machine, print_table, run_demur

USUAL_SPINS = "300000"


def seconds(data, folder):
    command = (
        "train",
        data,
        "-o",
        folder / "m.demur",
        "--recipe",
        "scratch",
        "--epochs",
        1,
        "--quiet",
    )
    own = run_demur(*command)[0]
    os.environ["GOMP_SPINCOUNT"] = USUAL_SPINS
    usual = run_demur(*command)[0]
    del os.environ["GOMP_SPINCOUNT"]
    return f"{own:.0f}", f"{usual:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="small images, such as those that `demur demo` draws")
    data = parser.parse_args().data
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        rows = [["Quiet", *seconds(data, Path(folder))]]
        # In a session of its own, as from another terminal: Linux shares time by session.
        loop = [sys.executable, "-c", "while True: pass"]
        with subprocess.Popen(loop, start_new_session=True) as busy:
            try:
                rows.append(["One core busy", *seconds(data, Path(folder))])
            finally:
                busy.kill()
    print_table(["Machine", "demur, s", "OpenMP's usual wait, s"], rows)


if __name__ == "__main__":
    main()
