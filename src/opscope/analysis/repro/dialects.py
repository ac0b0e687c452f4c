"""How each framework's script names an op, builds a tensor and takes a gradient."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from opscope.analysis.repro import literals
from opscope.analysis.repro.literals import DTYPE, matching, refuse

_LARGEST_SPAN = 2**28  # elements that a layout may spread over
_ACCELERATORS = ("cuda", "mps", "xpu")
# Ops that do more than compute.
_TORCH_EFFECTS = r"file|save|load|print|warn|seed|set_|unsafe|sparse|strided|resize|async|test"
_TENSORFLOW_EFFECTS = (
    "File|Save|Restore|Load|Print|PyFunc|Call|Dataset|Iterator|Reader|Writer|Summary|Debug|Immutable|Abort|Send"
    "|Recv|Rpc|Collective|Nccl|Variable|Resource|Session|Table|Queue|TPU|Xla"
)
# Each is a function of `lax` that takes what its primitive does.
_LAX_FUNCTIONS = """abs acos acosh add asin asinh atan atan2 atanh cbrt clamp cos cosh digamma div eq erf erf_inv erfc
    exp exp2 expm1 ge gt integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg pow rem rsqrt
    select_n sign sin sinh sqrt square sub tan tanh"""


class Tensor(NamedTuple):
    """All of it has been checked. `values` is the expression for its NumPy array."""

    name: str
    values: str
    dtype: str
    shape: list[int]
    strides: list[int] | None
    device: str | None


class Dialect(ABC):
    title: str
    package: str
    imports: tuple[str, ...]
    constants: str  # the pattern of the names that an argument may be

    def setup(self, tensors: Sequence[Tensor], code: str) -> list[str]:
        """The lines after the imports, for a script whose function is `code`."""
        return []

    def more_imports(self, code: str) -> list[str]:
        return []

    @abstractmethod
    def callee(self, op: Any, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The function to call for an op, and the keywords that it needs."""

    def value(self, spelling: dict[str, Any]) -> str:
        if "constant" not in spelling:
            raise refuse("an argument", spelling)
        return matching(self.constants, spelling["constant"], "a constant")

    @abstractmethod
    def tensor(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def gradients(self, names: list[str], variables: list[str]) -> list[str]:
        """The body of a function that takes `names` and `incoming`, and returns a gradient for each of `variables`."""

    def array(self, expression: str) -> str:
        return f"np.asarray({expression})"


class Torch(Dialect):
    title, package, imports = "PyTorch", "torch", ("import torch",)
    constants = rf"torch\.({DTYPE}|float8_e\dm\d[fnuz]*|strided|contiguous_format|preserve_format|channels_last(_3d)?)"

    def setup(self, tensors: Sequence[Tensor], code: str) -> list[str]:
        if device := next((own.device for own in tensors if own.device in _ACCELERATORS), None):
            return [f'device = "{device}" if torch.{device}.is_available() else "cpu"']
        return ['device = "cpu"'] * bool(re.search(r"\bdevice\b(?!=)", code))

    def callee(self, op: Any, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        name = matching(r"aten\._?[a-z][a-z0-9_]{0,79}\.[A-Za-z][A-Za-z0-9_]{0,39}", op, "an op's name")
        if re.search(_TORCH_EFFECTS, name):
            raise refuse("an op that only computes", op)
        return f"torch.ops.{name}", kwargs

    def value(self, spelling: dict[str, Any]) -> str:
        if "device" in spelling:
            return "device" if spelling["device"] in _ACCELERATORS else '"cpu"'
        return super().value(spelling)

    def tensor(self, tensor: Tensor) -> str:
        options = f"dtype=torch.{tensor.dtype}" + ", device=device" * (tensor.device in _ACCELERATORS)
        values, shape, strides = tensor.values, tensor.shape, tensor.strides
        if strides is None or len(strides) != len(shape) or 0 in shape:
            return f"torch.tensor({values}, {options})"
        own_shape = [length if stride else 1 for length, stride in zip(shape, strides, strict=True)]
        if own_shape != shape:
            values += f"[{', '.join(':' if stride else ':1' for stride in strides)}]"
        if _needs_strides(own_shape, strides):
            made = f"torch.empty_strided({own_shape}, {strides}, {options}).copy_(torch.tensor({values}))"
        else:
            made = f"torch.tensor({values}, {options})"
        return made if own_shape == shape else f"{made}.expand({shape})"

    def gradients(self, names: list[str], variables: list[str]) -> list[str]:
        return [
            *(f"{name}.requires_grad_()" for name in variables),
            f"return torch.autograd.grad(op({', '.join(names)}), [{', '.join(variables)}], incoming)",
        ]

    def array(self, expression: str) -> str:
        return f"np.array({expression}.tolist())"  # NumPy has no bfloat16


def _needs_strides(shape: list[int], strides: list[int]) -> bool:
    """Whether it is not row-major, and can be rebuilt: no two of its elements share memory."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    span = 1
    for axis in sorted(axes, key=strides.__getitem__):
        if strides[axis] < span:
            return False
        span += strides[axis] * (shape[axis] - 1)
    return span <= _LARGEST_SPAN and any(strides[axis] != math.prod(shape[axis + 1 :]) for axis in axes)


class TensorFlow(Dialect):
    title, package, imports = "TensorFlow", "tensorflow", ("import tensorflow as tf",)
    constants = rf"tf\.({DTYPE})"

    def callee(self, op: Any, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if re.search(_TENSORFLOW_EFFECTS, name := matching(r"[A-Z][A-Za-z0-9]{0,79}", op, "an op's name")):
            raise refuse("an op that only computes", op)
        return f"tf.raw_ops.{name}", kwargs

    def tensor(self, tensor: Tensor) -> str:
        return f"tf.{'cast' if tensor.dtype == 'bfloat16' else 'constant'}({tensor.values}, tf.{tensor.dtype})"

    def gradients(self, names: list[str], variables: list[str]) -> list[str]:
        watched = f"[{', '.join(variables)}]"
        return [
            "with tf.GradientTape() as tape:",
            f"    tape.watch({watched})",
            f"    result = op({', '.join(names)})",
            f'return tape.gradient(result, {watched}, incoming, unconnected_gradients="zero")',
        ]

    def array(self, expression: str) -> str:
        return f"tf.convert_to_tensor({expression}).numpy()"


class Jax(Dialect):
    title, package, imports = "JAX", "jax", ("import jax", "import jax.numpy as jnp")
    constants = (
        r"lax\.(GatherScatterMode|Precision|DotAlgorithmPreset|RoundingMethod|FftType|AccuracyMode"
        r"|linalg\.(Eig|Eigh)Implementation|linalg\.SvdAlgorithm)\.[A-Z][A-Z0-9_]{0,39}"
    )

    def setup(self, tensors: Sequence[Tensor], code: str) -> list[str]:
        is_wide = re.search(r"(int|float)64|complex128", " ".join([code, *(own.dtype for own in tensors)]))
        return ['jax.config.update("jax_enable_x64", True)'] * bool(is_wide)

    def more_imports(self, code: str) -> list[str]:
        lines = {"lax.": "from jax import lax", "primitives.": "from jax.extend.core import primitives"}
        return [line for use, line in lines.items() if use in code]

    def callee(self, op: Any, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        path = matching(r"(lax|lax\.linalg|primitives)\.[a-z][a-z0-9_]{0,79}_p", op, "a primitive's name")
        if re.search("call|feed|print|debug", path):
            raise refuse("a primitive that only computes", op)
        name, given = path.removeprefix("lax.")[:-2], {key: own for key, own in kwargs.items() if own is not None}
        if name in _LAX_FUNCTIONS.split() and given.keys() <= {"y"}:
            return f"lax.{name}", given
        return f"{path}.bind", kwargs

    def value(self, spelling: dict[str, Any]) -> str:
        match spelling:
            case {"scalar": number, "dtype": dtype}:
                return f"jnp.array({literals.literal(number, self.value)}, jnp.{literals.dtype(dtype)})"
            case {"dtype": dtype}:
                return f'jnp.dtype("{matching(f"{DTYPE}|float8_e[0-9]m[0-9][fnuz]*", dtype, "a dtype")}")'
            case {"record": name, "fields": dict(fields)}:
                name = matching(r"lax\.(Gather|Scatter|Conv)DimensionNumbers", name, "a kind of argument")
                given = (
                    f"{literals.argument_name(key)}={literals.literal(own, self.value)}" for key, own in fields.items()
                )
                return f"{name}({', '.join(given)})"
        return super().value(spelling)

    def tensor(self, tensor: Tensor) -> str:
        return f"jnp.asarray({tensor.values}, jnp.{tensor.dtype})"

    def gradients(self, names: list[str], variables: list[str]) -> list[str]:
        given = ", ".join(variables)
        function = "op" if names == variables else f"lambda {given}: op({', '.join(names)})"
        return [f"_, pull_back = jax.vjp({function}, {given})", "return pull_back(incoming)"]


DIALECTS: dict[str, Dialect] = {dialect.package: dialect for dialect in (Torch(), TensorFlow(), Jax())}
