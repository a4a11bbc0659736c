"""The cost of `explain` on one core, for shipped models: `python benchmarks/explain.py`."""

import time

from threadpoolctl import threadpool_limits

import sortinterp as si

if __name__ == "__main__":
    for name in ("agent-wide", "agent-length16", "sorter-plain"):
        model = si.load(name)
        with threadpool_limits(1):
            start = time.process_time()
            best = si.explain(model, progress=False).best
        print(f"{name:<16}{time.process_time() - start:6.1f} CPU s, imports included  {best}")
