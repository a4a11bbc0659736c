"""What the recipe for long sequences reaches on each kind of task, at length 6 and width 32.

python benchmarks/recipes.py [--seeds 10]
"""

import argparse

import numpy as np

import sortinterp as si
from sortinterp.training.ppo.settings import LONG_SEQUENCES

TASKS = [{"moves": "any"}, {"moves": "prefix"}, {"noise": 0.1}, {"hidden": 0.1}]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    print("| task | null | ceiling | mean accuracy | least | greatest | perfect agents |")
    for fields in TASKS:
        config = si.agent_config(task=si.SwapTask(6, **fields), d_model=32)
        scores = [si.evaluate(si.train_agent(config, 1_000_000, seed=seed, **LONG_SEQUENCES)) for seed in seeds]
        accuracies = np.array([each.accuracy for each in scores])
        row = scores[0].accuracy_null, scores[0].accuracy_ceiling, accuracies.mean(), accuracies.min(), accuracies.max()
        print(f"| {fields} |", *(f"{number:.3f} |" for number in row), f"{(accuracies == 1).sum()} |", flush=True)
