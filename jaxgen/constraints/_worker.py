"""A script that has outlines-core turn a pattern into an automaton over bytes.

It runs in a process of its own because outlines-core has no size limit and cannot be interrupted, and a pattern as
short as `[ab]*a[ab]{40}` has 2**41 states. It imports nothing of jaxgen, so that it starts in milliseconds.

The arguments are the folder that holds outlines-core and the limits on states, CPU seconds and memory. It reads the
pattern, and writes with `marshal` the start, the final states and `{state: {byte: state}}`.
"""

import marshal
import os
import sys
import threading
import time

TOO_MANY_STATES, OUT_OF_TIME = 3, 4

# outlines-core also builds an automaton that looks for a match at every offset. It is never used, and for `a.{40}` it
# has 2**41 states, unless the pattern starts with a mark that no match holds. Writing NUL as two bytes frees one.
NUL, _MARK = r"\x00\x01", r"\x00\x02"


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":  # Elsewhere the limit on time has to bound the memory too.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        inherited, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if inherited == resource.RLIM_INFINITY or inherited > size:
            resource.setrlimit(resource.RLIMIT_DATA, (size, hard))


def _exit_after(cpu_seconds: int) -> None:
    while time.process_time() < cpu_seconds:
        time.sleep(0.05)
    os._exit(OUT_OF_TIME)


def _main(folder: str, max_states: int, cpu_seconds: int, memory: int) -> None:
    sys.path.append(folder)
    from outlines_core import Index, Vocabulary

    threading.Thread(target=_exit_after, args=(cpu_seconds,), daemon=True).start()
    _limit_memory(memory)
    # Without the anchor, the automaton stops at the first match, and `a|ab` loses "ab".
    pattern = rf"{_MARK}(?:{sys.stdin.read()})\z"
    index = Index(pattern, Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    rows = index.get_transitions()
    halfway = {row[0]: rows[row[0]] for row in rows.values() if 0 in row}
    start = halfway[rows.pop(index.get_initial_state())[0]][2]
    rows = {state: row for state, row in rows.items() if state not in halfway}
    if len(rows) > max_states:
        os._exit(TOO_MANY_STATES)
    for row in rows.values():
        if 0 in row:
            row[0] = halfway[row[0]][1]
    sys.stdout.buffer.write(marshal.dumps((start, index.get_final_states(), rows)))


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
