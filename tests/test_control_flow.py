"""Each release of Python lays a function out in its own way. `at(n, loops)` is the nth call, within so many loops."""

import ast
import dis
import textwrap

import pytest

from opscope.capture.control_flow import control_flow

BODIES = {
    "a handler before the loop": """
        try:
            at(0, 0)
        except ImportError:
            at(1, 0)
        for _ in x:
            at(2, 1)
        at(3, 0)
    """,
    "a handler that continues, and a later loop": """
        for _ in x:
            try:
                at(0, 1)
            except KeyError:
                at(1, 1)
                continue
            at(2, 1)
        for _ in x:
            at(3, 1)
    """,
    "a handler that fetches the batch anew": """
        while x:
            try:
                at(0, 1)
            except StopIteration:
                at(1, 1)
            else:
                at(2, 1)
            at(3, 1)
        at(4, 0)
    """,
    "a handler at the end of an inner loop": """
        for _ in x:
            at(0, 1)
            for _ in x:
                try:
                    at(1, 2)
                except KeyError:
                    at(2, 2)
                except MemoryError:
                    at(3, 2)
        at(4, 0)
    """,
    "a loop that only a handler leaves": """
        while True:
            try:
                at(0, 1)
            except StopIteration:
                break
            at(1, 1)
        at(2, 0)
        for _ in x:
            at(3, 1)
    """,
    "with blocks": """
        with x:
            at(0, 0)
        for _ in x:
            with x:
                at(1, 1)
            at(2, 1)
        with x:
            for _ in x:
                at(3, 1)
        at(4, 0)
    """,
    "a while that continues or breaks": """
        while x < y:
            at(0, 1)
            if x:
                continue
            if y:
                at(1, 1)
                break
            at(2, 1)
        at(3, 0)
    """,
    "a comprehension within a loop": """
        for _ in x:
            at(0, 1)
            y = [item for item in x]
            at(1, 1)
        at(2, 0)
    """,
    "waiting": """
        await at(0, 0)
        async for _ in x:
            async with x:
                await at(1, 1)
            at(2, 1)
        at(3, 0)
        for _ in x:
            await at(4, 1)
    """,
}


@pytest.mark.parametrize("name", BODIES)
def test_calls_keep_the_order_and_the_loops_of_the_source(name):
    heading = "async def function(x, y):" if "await" in BODIES[name] else "def function(x, y):"
    source, names = heading + "\n" + textwrap.indent(textwrap.dedent(BODIES[name]), "    "), {}
    exec(source, names)
    code, found = names["function"].__code__, []
    calls = {node.lineno: node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)}
    for instruction in dis.get_instructions(code):
        if instruction.argval == "at":
            rank = control_flow(code).rank_at(instruction.offset)
            loops = sum(rank in loop for loop in control_flow(code).loops)
            found.append((rank, calls[instruction.positions.lineno].args[0].value, loops))

    expected = sorted(tuple(argument.value for argument in call.args) for call in calls.values())
    assert list(dict.fromkeys(call[1:] for call in sorted(found))) == expected
