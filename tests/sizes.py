"""Two sizes for a slow test: `make test-slow` runs it in full, and `make test-slow-part`, in CI, a part of it."""

import os


def sized(full, part):
    """`full`, or `part` in the reduced run. A part should take well under a minute, and still be able to fail."""
    return part if os.environ.get("SORTINTERP_SLOW_TESTS") == "part" else full
