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
