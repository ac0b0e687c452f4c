"""The other tools that find a NaN, each turned on as its documentation says.

Each function runs before the workload does, and is given a folder. It may return a context to run every step in.
"""


def detect_anomaly(_folder):
    import torch

    torch.autograd.set_detect_anomaly(True)


def debug_mode(_folder):
    """With stacks and a hash of each output, without which it shows neither a NaN nor its line."""
    from contextlib import contextmanager

    from torch.utils._debug_mode import DebugMode

    @contextmanager
    def logged():
        with DebugMode(record_stack_trace=True), DebugMode.log_tensor_hashes():
            yield

    return logged


def sherlorch(_folder):
    """With its defaults, which name no line: `capture_stack` costs milliseconds an op. It sees no gradient op."""
    import sherlorch

    return sherlorch.trace


def check_numerics(_folder):
    import tensorflow as tf

    tf.debugging.enable_check_numerics()


def dump_debug_info(folder):
    import tensorflow as tf

    tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH")


def debug_nans(_folder):
    import jax

    jax.config.update("jax_debug_nans", True)


def checkify(_folder):
    """As a user would edit the script: the step returns an error too, which is thrown after each call."""
    import jax
    from jax.experimental import checkify

    def checked(function, jit=jax.jit):
        compiled = jit(checkify.checkify(function, errors=checkify.float_checks))

        def call(*arguments):
            error, results = compiled(*arguments)
            error.throw()
            return results

        return call

    jax.jit = checked


PEERS = {
    "torch": {"detect_anomaly": detect_anomaly, "DebugMode": debug_mode, "sherlorch": sherlorch},
    "tf": {"enable_check_numerics": check_numerics, "enable_dump_debug_info": dump_debug_info},
    "jax": {"jax_debug_nans": debug_nans, "checkify": checkify},
}
