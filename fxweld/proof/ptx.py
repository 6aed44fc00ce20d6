"""Runs the templates' inline PTX in numpy, which Triton's interpreter cannot do.

It has only the instructions that they use, as the PTX manual defines them.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Words = NDArray[np.uint32]
_INSTRUCTION = re.compile(r"^(\w+)\.b32 (.*);$", re.MULTILINE)


def _prmt(a: _Words, b: _Words, selector: _Words) -> _Words:
    assert not selector & 0x8888, "a selector with its top bit set copies a sign"
    source = [word >> 8 * place & 255 for word in (a, b) for place in range(4)]
    return np.bitwise_or.reduce([source[selector >> 4 * i & 7] << 8 * i for i in range(4)])


def _lop3(a: _Words, b: _Words, c: _Words, table: _Words) -> _Words:
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def run(text: str, inputs: Sequence[_Words], output_count: int) -> list[_Words]:
    registers = {f"${output_count + place}": each for place, each in enumerate(inputs)}

    def read(operand: str) -> _Words:
        if operand.startswith("{"):
            low, high = map(read, operand[1:-1].split(", "))
            return low | high << np.uint32(16)
        return np.array(int(operand, 0), np.uint32) if operand[0].isdigit() else registers[operand]

    instructions = _INSTRUCTION.findall(text)
    assert len(instructions) + text.count(".reg") == text.count(";"), "an instruction is unknown"
    for name, operands in instructions:
        destination, *sources = re.findall(r"\{.*?\}|[$\w]+", operands)
        function = {"shr": np.right_shift, "prmt": _prmt, "lop3": _lop3, "mov": np.copy}[name]
        result = function(*map(read, sources))  # type: ignore[operator]
        if destination.startswith("{"):
            halves = result & 0xFFFF, result >> 16
            registers |= zip(destination[1:-1].split(", "), halves, strict=True)
        else:
            registers[destination] = result
    return [registers[f"${place}"] for place in range(output_count)]


def elementwise(text: str, codes: NDArray[np.uint8], results: int) -> list[NDArray[np.int16]]:
    """Runs it as `tl.inline_asm_elementwise` does, from four bytes to four 16-bit values each."""
    words = run(text, [np.ascontiguousarray(codes).reshape(-1).view(np.uint32)], 2 * results)
    pairs = (np.stack(words[2 * i : 2 * i + 2], -1) for i in range(results))
    return [pair.view(np.int16).reshape(codes.shape) for pair in pairs]
