"""Whether the two engines learn alike: accuracy over training, as means over seeds with 95% intervals.

python benchmarks/engines.py [--seeds 20] [--device cuda]
"""

import argparse
import time

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.studies import statistics
from sortinterp.training.ppo.driver import populations, train_population
from sortinterp.training.ppo.runs import plan_run

STEPS = (50_000, 100_000, 200_000, 400_000)


def accuracies(seeds, **where):
    runs = [plan_run(agent_architecture(6, 32), STEPS[-1], seed=seed, snapshots=STEPS, **where) for seed in seeds]
    started = time.perf_counter()
    agents = [agent for group in populations(runs) for agent in train_population(group)]
    seconds = time.perf_counter() - started
    print(f"{where}: {len(runs)} agents in {seconds:.1f} s, {len(runs) * STEPS[-1] / seconds:,.0f} steps a second")
    return {step: [si.evaluate(agent.snapshots[step]).accuracy for agent in agents] for step in STEPS}


def shown(estimate):
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    kernel = accuracies(range(arguments.seeds), engine="kernel")
    torch = accuracies(range(arguments.seeds), engine="torch", device=arguments.device)
    print("| steps | kernel | torch | difference |\n|---|---|---|---|")
    for step in STEPS:
        paired = [ours - theirs for ours, theirs in zip(kernel[step], torch[step], strict=True)]  # same first weights
        print(
            f"| {step:,} |",
            " | ".join(shown(statistics.mean(each)) for each in (kernel[step], torch[step], paired)),
            "|",
        )
