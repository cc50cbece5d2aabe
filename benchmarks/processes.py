"""Runs one measurement in a new process, with empty compilation caches."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from benchmarks.common import DEVICE_OPTIONS_VARIABLE


def add_device_arguments(parser):
    parser.add_argument(
        "--device", choices=["cpu", "gpu"], default="cpu", help="on a GPU, NumPyro vectorizes its chains"
    )
    parser.add_argument("--chains", type=int, help="the number of chains, in place of each side's default")
    parser.add_argument("--draws", type=int, help="the draws in each chain, in place of each side's default")


def select_device_options(arguments):
    """The keyword arguments for ``cb.sample`` that `add_device_arguments` parsed."""
    options = {"device": "gpu"} if arguments.device == "gpu" else {}
    counts = {"num_chains": arguments.chains, "num_samples": arguments.draws}
    return options | {name: count for name, count in counts.items() if count is not None}


def run_measurement(module_and_arguments, timeout, options, is_numpyro):
    """The JSON that the module prints last, or the status "stalled" after ``timeout`` seconds, or "failed"."""
    device, chain_count = options.get("device", "cpu"), options.get("num_chains", 4)
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            DEVICE_OPTIONS_VARIABLE: json.dumps(options),
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
            "NUMBA_CACHE_DIR": cache_directory,
            "TQDM_DISABLE": "1",
        }
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        if device == "cpu":
            environment["JAX_PLATFORMS"] = "cpu"
        if is_numpyro and device == "cpu":
            # One device per chain, and no YNN fusion, which can allocate gigabytes.
            environment["XLA_FLAGS"] = (
                f"--xla_force_host_platform_device_count={chain_count} --xla_cpu_experimental_ynn_fusion_type="
            )
        elif is_numpyro:
            environment["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # TensorFloat-32 is too coarse for HMC
        command = [sys.executable, "-m", *map(str, module_and_arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
            try:
                output, errors = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                return {"status": "stalled"}
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the process and any workers that it started
    if process.returncode:
        print(errors, file=sys.stderr)
        return {"status": "failed", "error": f"exit code {process.returncode}: {errors.strip()[-400:]}"}
    return json.loads(output.splitlines()[-1])
