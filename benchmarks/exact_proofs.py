"""Time the solver's proof of an agent on one thread, and the exact check of its bounds.

Usage: python benchmarks/exact_proofs.py [AGENT ...]

An agent is a pretrained model's name, a file, or the length of a hand-built agent.
"""

import json
import sys
import time

import sortinterp as si


def main(names: list[str]) -> None:
    for name in names:
        agent = si.reference_agent(int(name)) if name.isdigit() else si.load(name)
        start = time.process_time()
        certificate = si.certify(agent, method="solver", workers=1)
        print(f"{name}: holds={certificate.holds}, proof={certificate.proof}, {time.process_time() - start:.1f} CPU s")
        if bounds := certificate.bounds:
            start = time.process_time()
            print(f"  checked: {si.check_proof(agent, bounds)}, {time.process_time() - start:.1f} CPU s")
            print(f"  {sum(len(steps) for row in bounds for steps in row):,} steps, {len(json.dumps(bounds)):,} bytes")


if __name__ == "__main__":
    main(sys.argv[1:] or ["12", "agent-length12-repaired", "16", "agent-length16-repaired"])
