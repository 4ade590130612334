"""Runs a job again and again in forked processes, each killed one file operation later than the last.

usage: python -m tests.jobs.dying INPUT FOLDER SIGNAL fresh|overwrite
Leaves the state after kill number N in FOLDER/N.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import gpuanom
from gpuanom.jobs import unit
from tests.jobs.lakes import FAST

OPTIONS = FAST | {"device": "cpu", "overwrite": True, "keep": "all"}


def die_at(step, how):
    count = itertools.count()

    def audit(event, arguments):
        writes = event == "open" and isinstance(arguments[1], str) and arguments[1][0] in "wa"
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(count) == step:
            os.kill(os.getpid(), how)

    sys.addaudithook(audit)


def main(lake, folder, how, mode):
    unit.FEWEST_UNIT_ROWS = 1
    gpuanom.score(lake, folder / "earlier", **OPTIONS | {"seed": 5})
    for step in itertools.count():
        if mode == "overwrite":
            shutil.copytree(folder / "earlier", folder / str(step))
        if not (child := os.fork()):
            try:
                die_at(step, how)
                gpuanom.score(lake, folder / str(step), **OPTIONS)
            except KeyboardInterrupt:
                os._exit(130)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 130, -how), status
        if status == 0:
            return


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), signal.Signals[sys.argv[3]], sys.argv[4])
