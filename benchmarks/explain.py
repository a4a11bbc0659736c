"""The cost of `explain` and `test_hypothesis` on one core, for shipped models: `python benchmarks/explain.py`."""

import functools
import time
from collections import Counter

import torch
from threadpoolctl import threadpool_limits

import sortinterp as si

if __name__ == "__main__":
    torch.set_num_threads(1)
    sorter = si.load("sorter-plain")
    _ = sorter.model, si.explain, si.test_hypothesis  # the imports
    calls = {name: functools.partial(si.explain, si.load(name)) for name in ("agent-wide", "agent-length16")}
    counts = {"variable": Counter, "output": lambda _, counts: sorted(counts.elements())}
    calls["one hypothesis"] = functools.partial(si.test_hypothesis, sorter, **counts, site="resid_mid", layer=1, dims=9)
    calls["sorter-plain"] = functools.partial(si.explain, sorter)
    for name, call in calls.items():
        with threadpool_limits(1):
            start = time.process_time()
            found = call(progress=False)
        print(f"{name:<16}{time.process_time() - start:6.1f} CPU s  {getattr(found, 'headline', None) or found}")
