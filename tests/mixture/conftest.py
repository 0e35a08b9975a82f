import jax
import pytest

from fvgp_jax.mixture import variational

OPTIMISED = jax.jit(
    variational._run.__wrapped__, compiler_options={"xla_backend_optimization_level": 2}
)


@pytest.fixture(autouse=True, scope="module")
def _optimised_training():
    """`make test` turns LLVM's optimiser off, which only this long loop would pay for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variational, "_run", OPTIMISED)
        yield
