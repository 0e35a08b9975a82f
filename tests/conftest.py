import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True, scope="module")
def _room_for_compiled_code(request):
    """Linux allows a process 65,530 mappings. The solvers' tests make many that no others reuse."""
    yield
    if request.path.parent.name == "solvers":
        jax.clear_caches()
