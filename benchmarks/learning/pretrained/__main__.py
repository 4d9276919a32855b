"""Run the suite, or the tasks that are named, and print its tables. Repeating the command goes on where it stopped.

python -m benchmarks.learning.pretrained [TASK ...]
"""

import argparse
from pathlib import Path

from benchmarks.learning.pretrained import tables
from benchmarks.learning.pretrained.bench import Bench
from benchmarks.learning.pretrained.tasks import TASKS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
parser.add_argument("--out", type=Path, default=Path("runs/pretrained"))
arguments = parser.parse_args()
if unknown := set(arguments.tasks) - TASKS.keys():
    parser.error(f"There is no task {min(unknown)}. The tasks are {', '.join(TASKS)}.")

benches = [Bench(TASKS[name], arguments.out) for name in arguments.tasks or TASKS]
for make_table in (tables.rates, tables.scores, tables.savings, tables.gating):
    print(make_table(benches), end="\n\n", flush=True)
