import os

import jax

# The tests are mostly compilation, which JAX 0.9's older emitters do in 60% of the time.
if jax.__version_info__ < (0, 10) and os.environ.get("XLA_FLAGS"):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)
