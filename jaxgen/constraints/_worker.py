"""A script that has outlines-core turn a pattern into an automaton over bytes.

It runs in a process of its own because outlines-core has no size limit and cannot be interrupted, and a pattern as
short as `[ab]*a[ab]{40}` has 2**41 states. It imports nothing of jaxgen, so that it starts in milliseconds.

The arguments are the folder that holds outlines-core and the limits on states, CPU seconds and memory. It reads the
pattern, and writes with `marshal` the start, the final states and `{state: {byte: state}}`; or else exits with a status.
"""

import marshal
import os
import sys
import threading
import time

TOO_MANY_STATES, OUT_OF_TIME = 3, 4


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
    # Without the anchor, the automaton stops at the first match and `a|ab` loses "ab". A pattern that matches the empty
    # text would then start with that anchor, which outlines-core refuses, so a byte goes in front and is skipped.
    pattern = rf"\x00(?:{sys.stdin.read()})\z"
    index = Index(pattern, Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    transitions = index.get_transitions()
    if len(transitions) > max_states:
        os._exit(TOO_MANY_STATES)
    start = index.get_next_state(index.get_initial_state(), 0)
    sys.stdout.buffer.write(marshal.dumps((start, index.get_final_states(), transitions)))


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
