"""Reads what the decoding loop does from the text of a compiled program."""

import dataclasses
import math
import re

_BITS = {"pred": 8, "bf16": 16}
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](\{[^}]*\})?")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_FREE = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_MOVES = {"all-gather", "all-gather-start", "all-to-all", "collective-permute", "copy", "reshape", "slice", "transpose"}


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    operation: str
    rest: str

    @property
    def operands(self):
        return re.findall(r"%([^\s,)]+)", self.rest.split("), ")[0])

    def calls(self, *kinds):
        found = re.findall(rf"(?:{'|'.join(kinds)})=(\{{[^}}]*\}}|\S+)", self.rest)
        return re.findall(r"%([^\s,}]+)", " ".join(found))

    def size(self, dtype=None, main_memory=False):
        """The bytes of the result. On a TPU, a layout with `S(n)` is in the chip's small fast memory."""
        return sum(
            math.prod(map(int, filter(None, dims.split(","))))
            * (_BITS.get(kind) or int(re.sub(r"\D", "", kind) or 0))
            // 8
            for kind, dims, layout in _ARRAY.findall(self.shape)
            if dtype in (None, kind) and not (main_memory and "S(" in layout)
        )


class Program:
    def __init__(self, text):
        self.computations = {}
        for block in re.split(r"\n(?=\S)", text):
            if header := re.match(r"(ENTRY )?%(\S+) \(", block):
                lines = filter(None, map(_INSTRUCTION.match, block.splitlines()[1:]))
                self.computations["ENTRY" if header[1] else header[2]] = {m[1]: Instruction(*m.groups()) for m in lines}
        loops = [
            i for i in self._reached("ENTRY", "to_apply") if i.operation == "while" and 'jit(_run)/while"' in i.rest
        ]
        (self.body,) = loops[-1].calls("body")

    def _reached(self, computation, *kinds):
        for instruction in self.computations[computation].values():
            yield instruction
            for called in instruction.calls(*kinds):
                yield from self._reached(called, *kinds)

    def moves(self, dtype, least_bytes, operations=_MOVES):
        """The instructions of a step that only copy, re-lay or gather so large an array."""
        steps = self._reached(self.body, "body", "branch_computations", "true_computation", "false_computation")
        return [f"{i.name} = {i.shape}" for i in steps if i.operation in operations and i.size(dtype) >= least_bytes]

    def bytes_per_step(self, computation=None):
        """Estimates a step's main-memory traffic: operands and results, on the dearest branch, inner loops once."""
        instructions, total = self.computations[computation or self.body], 0
        for i in instructions.values():
            sizes = [instructions[name].size(main_memory=True) for name in i.operands if name in instructions]
            if inner := i.calls("body", "branch_computations", "true_computation", "false_computation"):
                total += max(map(self.bytes_per_step, inner))
            elif i.operation in ("copy-done", "slice-done"):  # Staging, between main memory and the fast one.
                total += i.size()
            elif re.search(r'op_name="[^"]*/(scatter|gather)"', i.rest):  # These touch only the rows that they name.
                total += sum(sizes) - max(sizes, default=0)
            elif i.operation not in _FREE and not i.operation.endswith("-start"):
                total += sum(sizes) + i.size(main_memory=True)
        return total
