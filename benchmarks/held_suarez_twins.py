"""The Held-Suarez twins under `auto`, with or without their short runs.

python benchmarks/held_suarez_twins.py OUTPUT_DIRECTORY EXAMPLE short|long SEED [SEED ...]
"""

import sys
from pathlib import Path

import tomli_w

import sigmatune
from support.trials import load_example, remove_short_runs


def main(output_directory, example_name, mode, *seeds):
    for seed in seeds:
        table, directory = load_example(example_name, seed=int(seed)), Path(output_directory, seed)
        directory.mkdir(parents=True)
        experiment_file = directory / "experiment.toml"
        experiment_file.write_text(
            tomli_w.dumps(table if mode == "short" else remove_short_runs(table))
        )
        sigmatune.run(experiment_file, directory / "campaign")
        status = sigmatune.status(directory / "campaign")
        print(
            f"seed {seed}: {status['stop_reason']} after {status['runs']}, "
            f"model time {status['model_time']:.1f}"
        )
        for name, truth in table["truth"]["parameters"].items():
            print(
                f"  {name} = {status['estimate'][name]:.6g} +- {status['sd'][name]:.2g} for {truth}"
            )
        print(" ", *status["verdict"], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
