"""Run the suite, or the tasks that are named, and print its tables. Repeating the command goes on where it stopped.

python -m benchmarks.learning [TASK ...]
"""

import argparse
from pathlib import Path

from benchmarks.learning import summary
from benchmarks.learning.bench import Bench
from benchmarks.learning.tasks import TASKS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
parser.add_argument("--out", type=Path, default=Path("runs/learning"))
parser.add_argument("--seeds", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.tasks) - TASKS.keys():
    parser.error(f"There is no task {min(unknown)}. The tasks are {', '.join(TASKS)}.")
benches = {
    name: Bench(TASKS[name], arguments.out / name, arguments.seeds) for name in arguments.tasks or TASKS
}
for bench in benches.values():
    bench.prepare()
for make_table in (summary.at_given_rates, summary.with_no_rate):
    print(make_table(benches), end="\n\n", flush=True)
