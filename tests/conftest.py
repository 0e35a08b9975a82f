import os

import jax
import pytest

# The tests are mostly compilation, which JAX 0.9's older emitters do in 60% of the time.
if jax.__version_info__ < (0, 10) and os.environ.get("XLA_FLAGS"):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True, scope="module")
def _room_for_compiled_code(request):
    """Linux allows a process 65,530 mappings. The solvers' tests make many that no others reuse."""
    yield
    if request.path.parent.name == "solvers":
        jax.clear_caches()
