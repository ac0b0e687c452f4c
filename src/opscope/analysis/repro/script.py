"""Puts the script together. Whatever it takes from the recording has passed `literals` or a dialect."""

import re
import textwrap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.repro import literals
from opscope.analysis.repro.dialects import DIALECTS, Tensor
from opscope.analysis.repro.failing import FailingOp
from opscope.analysis.repro.literals import refuse, whole_number
from opscope.recording.arrays import decode
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Provenance

_WIDTH = 120
_OWN_NAMES = """np torch tf jax jnp lax primitives load_file data device op gradients incoming tape result pull_back
    report found"""
_NOTES: dict[str, str] = {
    Provenance.CUT: "cut down to what gives the first offending element",
    Provenance.DERIVED: "worked out from the op's result, which is all that the gradient keeps",
    Provenance.STAND_IN: "a stand-in: the op overwrote the real values, which were finite",
}
_REPORT = '''\
def report(name, result, operands=()):
    """Prints the offending elements, and returns how many there are."""
    values = {array}
    offending = np.argwhere({test}).tolist()
    print(f"{{name}}: {{len(offending)}} of {{values.size}} elements are {word}")
    for index in offending[:10]:
        given = "".join(f", {{key}} = {{np.broadcast_to(data[key], values.shape)[tuple(index)]}}" for key in operands)
        print(f"  at {{index}}: {{values[tuple(index)]}}{{given}}")
    return len(offending)'''


class Script:
    """`arrays` are its data: bfloat16 is widened exactly, and a complex number is a pair."""

    def __init__(self, failing: FailingOp) -> None:
        framework = failing.facts.get("framework")
        if framework not in DIALECTS:
            raise refuse("its framework", framework)
        self.arrays: dict[str, NDArray[Any]] = {}
        self._failing, self._dialect, self._recipe = failing, DIALECTS[framework], failing.recipe
        self._taken = set(_OWN_NAMES.split())
        self._tensors: dict[int, Tensor] = {}  # those that are used, by position
        self._steps: list[str] = []  # the variable of each
        self._callees: list[str] = []
        self._loads: list[str] = []
        self.text = self._text()

    def _text(self) -> str:
        dialect, incoming = self._dialect, self._failing.incoming
        body = self._body()
        names = [own.name for own in self._tensors.values()]
        functions = [_function("op", names, body)]
        if incoming is None:
            ending = [f'found = report("result", op({", ".join(names)}){self._operands_shown()})']
        else:
            variables = [self._tensors[at].name for at in self._recipe["differentiated"] if at in self._tensors]
            if not variables:
                raise refuse("the operands of the gradient", self._recipe["differentiated"])
            functions.append(_function("gradients", [*names, "incoming"], dialect.gradients(names, variables)))
            self._load("incoming", incoming)
            ending = [f"result = gradients({', '.join(names)}, incoming)"]
            ending += [
                f'found {"+=" if at else "="} report("gradient of {name}", result[{at}]{self._operands_shown(name)})'
                for at, name in enumerate(variables)
            ]
        if self._recipe.get("xla") is True and dialect.package == "tensorflow":
            functions[-1] = f"@tf.function(jit_compile=True)\n{functions[-1]}"
        code = "\n".join(body)
        plain_imports = sorted([*dialect.imports, "import numpy as np"])
        imports = [*plain_imports, *dialect.more_imports(code), "from safetensors.numpy import load_file"]
        setup = dialect.setup(list(self._tensors.values()), code)
        setup.append('data = load_file(__file__.removesuffix(".py") + ".safetensors")')
        ending = [f'print("{dialect.title}", {dialect.imports[0].split()[-1]}.__version__)', *ending]
        top = "\n\n".join([self._heading(), "\n".join(imports), "\n".join([*setup, *self._loads])])
        return "\n\n\n".join(
            [top, *functions, self._report(), "\n".join([*ending, "raise SystemExit(1 if found else 0)\n"])]
        )

    def _body(self) -> list[str]:
        steps, lines = self._recipe["steps"], []
        for at, step in enumerate(steps):
            callee, kwargs = self._dialect.callee(step["op"], step["kwargs"])
            arguments = [literals.literal(value, self._value) for value in step["args"]]
            arguments += [
                f"{literals.argument_name(key)}={literals.literal(own, self._value)}" for key, own in kwargs.items()
            ]
            self._callees.append(callee.removesuffix(".bind"))
            self._steps.append(literals.variable_name(f"t{at}" if len(steps) > 1 else "out", self._taken))
            lines.append((callee, arguments))
        result = self._value(self._recipe["result"])
        targets = [f"{name} = " for name in self._steps]
        if is_returned := self._steps[-1:] == [result]:
            targets[-1] = "return "
        elif len(steps) == 1 and "tensor" in self._recipe["result"]:
            targets = [""]  # it works in place
        calls = [line for target, call in zip(targets, lines, strict=True) for line in _call(target + call[0], call[1])]
        return calls if is_returned else [*calls, f"return {result}"]

    def _value(self, spelling: dict[str, Any]) -> str:
        match spelling:
            case {"tensor": int(at)} if at in self._failing.tensors:
                if at not in self._tensors:
                    row = self._failing.tensors[at]
                    self._tensors[at] = self._load(literals.variable_name(row["name"], self._taken), row)
                return self._tensors[at].name
            case {"step": int(at), "slot": slot} if 0 <= at < len(self._steps):
                return self._steps[at] + ("" if slot is None else f"[{whole_number(slot, 'the place of a result')}]")
            case {"tensor": _}:
                raise refuse("an operand that it holds", spelling)
        return self._dialect.value(spelling)

    def _load(self, name: str, row: Row) -> Tensor:
        dtype, shape = literals.dtype(row["dtype"]), [whole_number(length, "a length") for length in row["shape"]]
        strides = row["strides"] and [whole_number(stride, "a stride") for stride in row["strides"]]
        array, values = np.array(decode(dtype, shape, row["data"]), order="C"), f'data["{name}"]'
        if array.dtype.kind == "c":
            array, values = np.stack([array.real, array.imag], -1), f"{values}.view(np.{dtype})[..., 0]"
        self.arrays[name], tensor = array, Tensor(name, values, dtype, shape, strides, row["device"])
        self._loads += [f"# {name} is {_NOTES[row['provenance']]}."] if row["provenance"] in _NOTES else []
        self._loads.append(f"{name} = {self._dialect.tensor(tensor)}  # shape {shape}")
        return tensor

    def _operands_shown(self, variable: str | None = None) -> str:
        """Those whose elements line up with the result's, or with those of the gradient of `variable`."""
        shapes = {own.name: own.shape for own in self._tensors.values() if "complex" not in own.dtype}
        if variable is None:
            shown = list(shapes) if self._recipe.get("pointwise") is True else []
        else:
            is_alike = self._failing.incoming and self._failing.incoming["shape"] == shapes.get(variable)
            shown = [variable, "incoming"][: 2 if is_alike else variable in shapes]
        return ", [" + ", ".join(f'"{name}"' for name in shown) + "]" if shown else ""

    def _report(self) -> str:
        """An infinity in an operand, such as a mask, may rightly reach the result."""
        has_mask = not all(np.isfinite(array).all() for array in self.arrays.values())
        is_nan = self._failing.makes_nan and has_mask
        test, word = ("np.isnan(values)", "NaN") if is_nan else ("~np.isfinite(values)", "not finite")
        return _REPORT.format(array=self._dialect.array("result"), test=test, word=word)

    def _heading(self) -> str:
        failing, versions = self._failing, self._failing.facts.get("versions", {})
        op = self._callees[0] if len(self._callees) == 1 else f"A function of {len(self._callees)} primitives"
        value = "NaN" if failing.makes_nan else "an infinity"
        if failing.incoming is not None:
            claim = f"The gradient of {op[0].lower()}{op[1:]} is not finite."
        elif forward := _plain(r"[A-Za-z][\w.]{0,99}", failing.forward_kernel):
            claim = f"{op} gives {value}, as a part of the gradient of {forward}."
        else:
            claim = f"{op} gives {value}."
        packages = (
            (name, versions.get(name)) for name in (self._dialect.package, "jaxlib", "numpy", "python", "opscope")
        )
        releases = ", ".join(f"{name} {own}" for name, own in packages if _plain(r"\d[\w.+-]{0,59}", own))
        step = whole_number(failing.origin.step, "a step")
        about = f"The operands are those of step {step} of a real run{releases and f', with {releases}'}."
        usage = "Keep repro.safetensors beside this file. It exits with 1 if the value recurs, and otherwise with 0."
        return f'"""{claim}\n\n{textwrap.fill(about, _WIDTH)}\n{usage}\n"""'


def _plain(pattern: str, text: Any) -> str | None:
    """For what a script can do without."""
    return text if isinstance(text, str) and re.fullmatch(pattern, text, re.ASCII) else None


def _call(start: str, arguments: list[str]) -> list[str]:
    """Its lines, within a function."""
    if len(line := f"{start}({', '.join(arguments)})") + 4 <= _WIDTH:
        return [line]
    lines = []
    for argument in arguments:
        record = re.fullmatch(r"([\w=.]+)\((\w+=.*)\)", argument)
        *first, last = _call(record[1], re.split(r", (?=\w+=)", record[2])) if record else [argument]
        lines += [*first, f"{last},"]
    return [f"{start}(", *(f"    {own}" for own in lines), ")"]


def _function(name: str, parameters: list[str], body: list[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
