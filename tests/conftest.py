import os

from hypothesis import HealthCheck, settings
from jaxtyping import install_import_hook

# Tests run in two processes, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Check the jaxtyping shapes of the array-level modules on every call.
install_import_hook(
    ["sortinterp.tasks.permutations", "sortinterp.tasks.inputs", "sortinterp.models.folding"], "beartype.beartype"
)

# While one process compiles the kernel, the other runs tests that do without it, and does not compile it too.
FIRST = ("tests/training/test_kernel.py", "tests/rasp/", "tests/probes/")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the files that have the most tests


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, FIRST), True].index(True))
