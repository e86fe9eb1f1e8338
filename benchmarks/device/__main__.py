"""Checks a GPU or a TPU, and times it beside transformers, in under ten minutes and with no network."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import machine, report
from benchmarks.device import groups
from benchmarks.device.stages import FAILED, rows_of
from benchmarks.processes import isolated
from benchmarks.workloads import LLAMA_8B, QWEN3_SMALL, THIN


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes and one check, as a CPU can run")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the stages whose name holds this")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit, shared among the stages (default: 9.5)")
    parser.add_argument("--output", type=Path, default=Path("device.md"), help="the table's file (default: device.md)")
    arguments, start = parser.parse_args(), time.monotonic()

    described, is_small = isolated(machine.describe), arguments.small
    if described["platform"] == "cpu" and not is_small:
        parser.error("JAX sees no GPU or TPU: install jaxgen's `cuda` or `tpu` extra, or pass --small")
    bandwidth = described["bytes_per_second"]
    jobs = [groups.Job(shape, "bfloat16", bandwidth) for shape in (QWEN3_SMALL, LLAMA_8B)]
    jobs = [groups.Job(THIN, "float32", bandwidth, groups=2, samples=2, shared=32, new=4)] if is_small else jobs

    # Each stage has a share of the time, and gets what those before it have left.
    stages: dict[str, tuple[int, str, tuple[Any, ...]]] = {"attention": (2, "forms:attention", (is_small, bandwidth))}
    for job in jobs:
        stages[f"{job.shape} jaxgen"] = 3, "groups:jaxgen", (job,)
        stages[f"{job.shape} transformers"] = 2, "groups:transformers", (job, is_small)
    stages["agreement"] = 3, "agreement:rows", ("Engine" if is_small else "",)
    if not (chosen := [stage for name, stage in stages.items() if arguments.only in name]):
        parser.error(f"--only must be part of one of these: {', '.join(stages)}")

    with arguments.output.open("w", encoding="utf-8") as file:

        def say(text: str) -> None:
            for stream in (sys.stdout, file):
                print(text, end="", file=stream, flush=True)

        say(f"{report.machine_line(described)}\n{report.table(['What', 'Measured'], [])}")
        deadline, failures = start, []
        for share, stage, given in chosen:
            deadline += 60 * arguments.minutes * share / sum(share for share, _, _ in chosen)
            for row in rows_of(f"{__package__}.{stage}", given, deadline):
                say(report.line(row))
                failures += [row[0]] if FAILED in row[1] else []
        say(f"\nThis took {time.monotonic() - start:.0f} s.\n")
    sys.exit(f"Failed: {'; '.join(failures)}" if failures else None)


if __name__ == "__main__":
    main()
