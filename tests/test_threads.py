"""No result depends on another thread or on the order of imports, and no error goes unread."""

import ast
import subprocess
import sys
import threading
from pathlib import Path

import jax
import oracles
import pytest
from oracles import run_python

import fvgp_jax as fv
from fvgp_jax._base.threads import in_background

X, Y = oracles.problem(12)
BOX = [[0.01, 10]] * 3

# A deadlock needs luck. Its cause does not: an import in a thread that runs beside other imports.
WATCH = """
import sys, threading, jax, numpy as np, fvgp_jax as fv
from fvgp_jax._base import threads
from fvgp_jax.gp import GP
from fvgp_jax.ggmp import GGMP, hyperparameters
jax.config.update("jax_enable_x64", True)
x = np.linspace(0, 1, 12)
y = np.sin(6 * x) + 0.1 * np.cos(99 * x)
key, model, data, box = jax.random.key(0), fv.Model(), fv.Data(x, y), [[0.01, 10]] * 2
unsafe = []
class Watch:
    def find_spec(self, name, *_):
        elsewhere = threading.current_thread() is not threading.main_thread()
        if elsewhere and not (caller_waits and threads._importing._is_owned()):
            unsafe.append(name)
sys.meta_path.insert(0, Watch())
caller_waits = {waits}
{call}
assert not unsafe, unsafe
"""
FIRST_CALLS = {
    "fit": "assert fv.fit(model, data).converged",
    "fit_global": "assert fv.fit_global(key, model, data, generations=2).converged",
    "find_optima": "assert fv.find_optima(key, model, data, walkers=2, rounds=1)",
    "sample_params": "fv.sample_params(key, model, data, draws=8, warmup=20, chains=2)",
    "fit_many": "assert fv.fit_many(model, [data, data]).converged.all()",
    "fit_mixture": "fv.fit_mixture(fv.Stations.from_samples(x.round(), y), 1, rounds=2)",
    "vecchia": """
near = fv.Model(solver=fv.Vecchia(3))
fv.predict(fv.condition(near, fv.init_params(near, data), data), x).mean.block_until_ready()""",
    "GP.train": "GP(1, x, y, [1, 1]).train(box, max_iter=2)",
    "GP.train_async": """
gp = GP(1, x, y, [1, 1])
for name in ("L-BFGS-B", "TNC"):
    assert gp.train_async(box, max_iter=1, local_optimizer=name).get_final()""",
    "GGMP.train": """
hps = hyperparameters([1, 1], [[0, 1]] * 2, [[1, 1, 0]] * 2, [[*box, [-1, 1]]] * 2)
ggmp = GGMP(x, [(x, x)] * 12, hps_obj=hps, likelihood_terms=2, gp_eval_parallel=True)
ggmp.initLikelihoods([y, -y]), ggmp.initGPs()
ggmp.train(method="hgdl", max_iter=1, pop_size=1)""",
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_a_first_call_in_a_new_process_imports_safely(name):
    waits = name in ("find_optima", "sample_params", "fit_many", "GGMP.train")
    run_python(WATCH.format(waits=waits, call=FIRST_CALLS[name]))


def test_first_calls_from_several_threads_at_once():
    calls = [FIRST_CALLS[name] for name in ("fit", "vecchia", "GP.train")]
    call = f"""
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(3).map(lambda code: exec(code, dict(globals())), {calls!r}))"""
    run_python(WATCH.format(waits=True, call=call))


def test_late_imports_take_turns():
    root = Path(fv.__file__).parent
    late = {
        path.name
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom) and node.col_offset
    }
    assert late <= {"axes.py", "flights.py"}  # matplotlib is for one thread anyway


def test_background_work_ends_with_its_block_and_raises():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError), in_background(lambda: 1 / 0):
        pass
    assert threading.active_count() == before


def test_workers_have_the_callers_settings():
    seen = []

    def log_prior(params):
        seen.append(jax.default_matmul_precision.value)
        return 0.0

    with jax.default_matmul_precision("highest"):
        fv.fit_many(fv.Model(), [fv.Data(X, Y)], log_prior=log_prior)
    assert set(seen) == {"highest"}


FAILING = """
import threading, numpy as np
from fvgp_jax.gp import GP
def kernel(x1, x2, h, gp):
    if threading.current_thread() is not threading.main_thread():
        raise ZeroDivisionError
    return gp.default_kernel(x1, x2, h)
gp = GP(1, [0, 1, 2], [0, 1, 0], [1, 1], gp_kernel_function=kernel)
training = gp.train_async([[0.1, 10]] * 2)
training._thread.join()
"""


def test_an_error_of_background_training_is_raised_on_stopping_or_at_exit():
    exec(FAILING, names := {})
    with pytest.raises(ZeroDivisionError):
        names["gp"].stop_training(names["training"])
    names["gp"].kill_training(names["training"])
    ended = subprocess.run([sys.executable, "-c", FAILING], capture_output=True, text=True)
    assert "ZeroDivisionError" in ended.stderr
