"""Hold attribution's ranking of edges against the exact one, on compiled programs and on trained models.

Run: python benchmarks/circuits.py
"""

import time
import warnings

import torch

import sortinterp as si


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "attribution's scores")  # the last column says the same
    programs = {"sort": si.rasp.sort(), "reverse": si.rasp.reverse(), "histogram": si.rasp.histogram()}
    models = {name: si.rasp.compile(program, range(6), 5) for name, program in programs.items()}
    models |= {name: si.load(name) for name in ("agent-wide", "sorter-plain")}
    print("model         method       edges  for 0.99  null  rank correlation  sum / effect  CPU s")
    for name, model in models.items():
        exact = None
        for method in ("exact", "attribution"):
            start = time.process_time()
            circuit = si.find_circuit(model, method=method, progress=False)
            seconds, scores = time.process_time() - start, circuit.edges.set_index(["source", "target"]).score
            exact = scores if exact is None else exact
            acting = exact.abs() > 1e-6  # the others tie at zero
            correlation = exact[acting].abs().rank().corr(scores[exact[acting].index].abs().rank())
            needed = len(circuit.top(0.99))
            null = circuit.curve.set_index("edges").faithfulness_null[needed]
            print(
                f"{name:<13} {method:<12} {len(scores):>5} {needed:>9} {null:>5.2f} {correlation:>17.2f} "
                f"{scores.sum() / circuit.effect:>13.2f} {seconds:>6.1f}"
            )
            if name in programs:
                places = scores.index.get_indexer(exact[acting].index) + 1
                print(f"{'':<13} places of the wired edges: {places.tolist()}")


if __name__ == "__main__":
    main()
