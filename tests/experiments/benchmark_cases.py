"""Cases for the tests of rounds. A process of their own imports this file."""

import os
import subprocess
import sys
import time
from pathlib import Path

from experiments.benchmarks.timing import Work, race


def logged(log, name, setting):
    def call():
        with open(log, "a") as file:
            file.write(name)

    return {"times": race({"ours": Work(call)}, setting.repeats, setting)}


def crashing(setting):
    os._exit(7)


def endless(pid_file, setting):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(pid_file).write_text(str(child.pid))
    time.sleep(600)
