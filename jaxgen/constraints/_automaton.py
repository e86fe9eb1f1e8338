"""The automaton of a pattern over bytes, which outlines-core builds."""

import dataclasses
import marshal
import subprocess
import sys
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt16

from jaxgen.constraints import _worker
from jaxgen.constraints._limits import BUILD_CPU_SECONDS, BUILD_MEMORY_BYTES, MAX_STATES, too_large

DEAD = 0
"""The state of a text that no match starts with."""


@dataclasses.dataclass(frozen=True)
class Automaton:
    """Reads UTF-8 from `start`, and is in a `final` state after exactly the texts that match."""

    start: int
    final: Bool[np.ndarray, " states"]
    successors: UInt16[np.ndarray, "256 states"]


def build_automaton(pattern: str) -> Automaton:
    start, final, transitions = marshal.loads(_run_worker(pattern))
    number = {state: index for index, state in enumerate(transitions, start=DEAD + 1)}
    successors = np.zeros((257, len(number) + 1), np.uint16)  # The last row is for outlines-core's own end token.
    for state, row in transitions.items():
        successors[list(row), number[state]] = [number.get(target, DEAD) for target in row.values()]
    return Automaton(number[start], np.array([False, *(state in final for state in number)]), successors[:256])


def _run_worker(pattern: str) -> bytes:
    try:
        import outlines_core
    except ImportError as error:
        raise ImportError("constraints need outlines-core: pip install 'jaxgen[constraints]'") from error

    arguments = Path(outlines_core.__file__).parents[1], MAX_STATES, BUILD_CPU_SECONDS, BUILD_MEMORY_BYTES
    command = [sys.executable, "-I", "-S", _worker.__file__, *map(str, arguments)]
    result = subprocess.run(command, input=pattern.encode("ascii"), capture_output=True, check=False)
    if result.returncode == 0:
        return result.stdout
    message = result.stderr.decode(errors="replace").strip()
    if result.returncode == _worker.TOO_MANY_STATES:
        raise too_large(f"its automaton has more than {MAX_STATES:,} states")
    if result.returncode == _worker.OUT_OF_TIME or "memory allocation" in message or "MemoryError" in message:
        effort = f"{BUILD_CPU_SECONDS} CPU seconds and {BUILD_MEMORY_BYTES >> 20} MiB"
        raise too_large(f"its automaton, which may have {MAX_STATES:,} states, could not be built in {effort}")
    if "Failed to build DFA" in message:  # The syntax is ours and valid, which leaves the limit on nesting.
        raise ValueError("the constraint is nested too deeply for outlines-core")
    raise RuntimeError(f"outlines-core failed with status {result.returncode}: {message[-500:]}")
