"""Reads what the decoding loop does from the text of a compiled program."""

import dataclasses
import math
import re

import numpy as np

_BITS = {"pred": 8, "bf16": 16}
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](\{[^}]*\})?")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_FREE = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_CONTROL = ("body", "branch_computations", "true_computation", "false_computation")
_PICKS, _UPDATES = {"dynamic-slice", "gather", "slice"}, {"dynamic-update-slice", "scatter"}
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

    @property
    def arrays(self):
        """The dtype and the shape of each result that is in main memory."""
        found = _ARRAY.findall(self.shape)
        return [(kind, [int(n) for n in dims.split(",") if n]) for kind, dims, layout in found if "S(" not in layout]

    @property
    def elements(self):
        return sum(math.prod(map(int, filter(None, dims.split(",")))) for _, dims, _ in _ARRAY.findall(self.shape))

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
    """A step is one turn of the decoding loop or, without `has_loop`, the whole program."""

    def __init__(self, text, has_loop=True):
        self.computations = {}
        for block in re.split(r"\n(?=\S)", text):
            if header := re.match(r"(ENTRY )?%(\S+) \(", block):
                lines = filter(None, map(_INSTRUCTION.match, block.splitlines()[1:]))
                self.computations["ENTRY" if header[1] else header[2]] = {m[1]: Instruction(*m.groups()) for m in lines}
        loops = [
            i
            for i in self._reached("ENTRY", "to_apply")
            if i.operation == "while" and 'jit(run_traced)/while"' in i.rest
        ]
        (self.body,) = loops[-1].calls("body") if has_loop else ["ENTRY"]

    def _reached(self, computation, *kinds):
        for instruction in self.computations[computation].values():
            yield instruction
            for called in instruction.calls(*kinds):
                yield from self._reached(called, *kinds)

    @property
    def conditionals(self):
        """Branches and inner loops of a step. A GPU waits for the host at each, unless it knows a loop's count."""
        step = self._reached(self.body, *_CONTROL)
        return [i for i in step if i.operation in ("conditional", "while") and "known_trip_count" not in i.rest]

    @property
    def kernels(self):
        """What a step launches, in all its branches."""
        return [i for i in self._reached(self.body, *_CONTROL) if i.operation not in _FREE and not i.calls(*_CONTROL)]

    def moves(self, dtype, least_bytes, operations=_MOVES):
        """The instructions of a step that only copy, re-lay or gather so large an array."""
        moving = (i for i in self.kernels if i.operation in operations)
        return [f"{i.name} = {i.shape}" for i in moving if i.size(dtype) >= least_bytes]

    def writes(self, is_large):
        """What in a step writes a whole array for which `is_large(dtype, shape)` holds, other than to stage it."""
        whole = (i for i in self.kernels if not self._updates(i) and not i.operation.endswith(("-start", "-done")))
        return [f"{i.name} = {i.shape}" for i in whole if any(is_large(*array) for array in i.arrays)]

    def _updates(self, instruction):
        """Whether it changes a part of an array, in place."""
        if instruction.operation != "fusion":
            return instruction.operation in _UPDATES
        inner = self.computations[instruction.calls("calls")[0]].values()
        return any(self._updates(i) and i.size() == instruction.size() for i in inner)

    def _elements_read(self, instruction, index):
        """How many elements an instruction picks from one of its operands, or infinity if it reads them all."""
        if instruction.operation != "fusion":
            return instruction.elements if instruction.operation in _PICKS and index == 0 else math.inf
        inner = self.computations[instruction.calls("calls")[0]]
        (parameter,) = (i for i in inner.values() if i.operation == "parameter" and i.rest.startswith(f"{index})"))
        return self._read_of(parameter.name, inner)

    def _read_of(self, name, instructions):
        total = math.inf if name == next(reversed(instructions)) else 0  # The last one is the result.
        for user in (i for i in instructions.values() if name in i.operands):
            if user.operation in ("bitcast", "convert"):
                total += self._read_of(user.name, instructions)
            elif not (user.operation in _UPDATES and user.operands[0] == name):
                total += self._elements_read(user, user.operands.index(name))
        return total

    def bytes_per_step(self, pages=None):
        """Estimates a step's main-memory traffic: operands and results, on the dearest branch, inner loops once.

        What attention over pages reads depends on the table, so `pages` must say: see `PageReads`.
        """
        return sum(self._traffic(self.body, pages))

    def _traffic(self, computation, pages):
        """The bytes that are read from the pool of pages, and all others."""
        instructions, totals = self.computations[computation], np.zeros(2)
        for i in instructions.values():
            if inner := i.calls(*_CONTROL):
                once = max((self._traffic(called, pages) for called in inner), key=sum)
                # In its last turn, a loop over pages reads one page again and again in place of those past the end.
                totals += [pages.by(i), once[1] * math.ceil(pages.by(i) / once[0])] if once[0] else once
            elif i.operation in ("copy-done", "slice-done"):  # Staging, between main memory and the fast one.
                totals[1] += i.size()
            elif i.operation not in _FREE and not i.operation.endswith("-start"):
                own = self._traffic_of(i, instructions, pages)
                totals += [pages.by(i), own[1]] if i.operation == "custom-call" and own[0] else own
        return totals

    def _traffic_of(self, instruction, instructions, pages):
        totals = np.array([0.0, 0 if self._updates(instruction) else instruction.size(main_memory=True)])
        for index, operand in enumerate(map(instructions.get, instruction.operands)):
            if operand and not (instruction.operation in _UPDATES and index == 0):
                share = self._elements_read(instruction, index) / max(1, operand.elements)
                is_pool = pages is not None and operand.elements in pages.pool_elements
                totals[0 if is_pool else 1] += operand.size(main_memory=True) * min(1, share)
        return totals


@dataclasses.dataclass(frozen=True)
class PageReads:
    """The bytes of one layer's pages that its rows read for themselves, and that their tiles read for them."""

    pool_elements: set
    own: float
    shared: float

    def by(self, instruction):
        """Those that a loop must get through, or that a kernel reads."""
        return self.shared if "shared_pages" in instruction.rest else self.own
