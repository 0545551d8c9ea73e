"""The Held-Suarez demo with a fifth of its members lost at random.

python benchmarks/failing_members.py [SEED ...]
"""

import sys

from support.trials import UnreliableTrial, load_example

for seed in map(int, sys.argv[1:] or [1]):
    with UnreliableTrial(load_example("held-suarez-demo"), seed) as trial:
        run_count, result = trial.calibrate()
    estimate = result.estimate.round(3)
    print(f"seed {seed}: {result.stop_reason} at {estimate} after {run_count} long runs")
