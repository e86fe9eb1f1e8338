"""Measures jaxgen beside other engines, each in a process of its own on the same cores, and prints Markdown tables."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from benchmarks import against_release, jobs, machine, report
from benchmarks.compare import compare
from benchmarks.engines import BASELINE, ENGINES
from benchmarks.processes import isolated
from benchmarks.workloads import LARGE_WORKLOADS, WORKLOADS

FEATURES = {
    **dict.fromkeys(("loop", "speculation", "samples", "constrained"), "features"),
    **dict.fromkeys(("rollouts", "own_settings", "adapters", "host_time"), "rollouts"),
    **dict.fromkeys(("growth", "memory", "compilation", "perplexity", "narrow_weights", "many_sizes"), "resources"),
    **dict.fromkeys(("pythia", "whisper", "experts", "recurrent", "families", "bridge"), "architectures"),
    **dict.fromkeys(("steering", "guidance"), "inside"),
    **dict.fromkeys(("gradient", "grpo"), "training"),
    **dict.fromkeys(("narrow_cache", "int4"), "resources"),
    **dict.fromkeys(("samplers", "grammar"), "rules"),
    **dict.fromkeys(("images", "long_sound"), "senses"),
    "patching": "patching",
    "server": "server",
    "recursive_schema": "schemas",
    "workarounds": "workarounds",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: all that can run")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the workloads whose name holds this")
    parser.add_argument("--rounds", type=int, default=2, help="timed runs after the first call (default: 2)")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--random-weights", action="store_true", help="needs no network; leaves out CTranslate2")
    parser.add_argument(
        "--large", action="store_true", help="Llama-3-8B's shape with random weights, for an accelerator"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the comparison")
    parser.add_argument(
        "--features", nargs="*", choices=FEATURES, help="measure these features (default: all but many_sizes) instead"
    )
    parser.add_argument(
        "--jobs", nargs="*", choices=jobs.JOBS, help="time these whole processes (default: all) instead"
    )
    parser.add_argument(
        "--engine",
        nargs="*",
        choices=against_release.CASES,
        help="time these warm cases (default: all) beside --baseline",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FOLDER", help="compare with the jaxgen in this checkout, and only --engines"
    )
    arguments = parser.parse_args()
    if arguments.baseline:
        os.environ[BASELINE] = str(arguments.baseline.resolve())

    random = arguments.random_weights or arguments.large
    engines = arguments.engines or [
        name for name in ENGINES if name != "baseline" and not (random and name.startswith("ctranslate2"))
    ]
    engines = list(dict.fromkeys([*(arguments.engines or ["jaxgen"]), "baseline"])) if arguments.baseline else engines
    if random and any(name.startswith("ctranslate2") for name in engines):
        parser.error("CTranslate2's converter needs a real checkpoint and its tokenizer")
    workloads = [w for w in (LARGE_WORKLOADS if arguments.large else WORKLOADS) if arguments.only in w.name]
    if not workloads or arguments.rounds < 1:
        parser.error("nothing to measure: check --only and --rounds")

    if arguments.engine is not None and not arguments.baseline:
        parser.error("--engine needs --baseline")

    described = isolated(machine.describe)
    print(report.machine_line(described), flush=True)
    if arguments.jobs is not None:
        peer = "baseline" if arguments.baseline else "transformers"
        print(report.table(jobs.header(peer), []), end="")
        for name in arguments.jobs or jobs.JOBS:
            print(report.line(jobs.compare(name, peer, arguments.rounds)), end="", flush=True)
        return
    if arguments.engine is not None:
        print(report.table(against_release.HEADER, []), end="")
        for name in arguments.engine or against_release.CASES:
            print(report.line(against_release.compare(name, arguments.rounds)), end="", flush=True)
        return
    if arguments.features is not None:
        print(report.table(["What", "Measured"], []), end="")
        for name in arguments.features or [name for name in FEATURES if name != "many_sizes"]:
            measure = getattr(importlib.import_module(f"benchmarks.{FEATURES[name]}"), name)
            sys.stdout.writelines(report.line(row.cells()) for row in isolated(measure))
            sys.stdout.flush()
        return

    figures = compare(workloads, engines, arguments.dtype, arguments.rounds, random)
    print(report.speed_table(figures, engines))
    print(report.ratio_table(figures, engines))
    print(report.bandwidth_table(figures, engines, described, 4 if arguments.dtype == "float32" else 2))
    print(report.cost_table(figures, engines))
    if arguments.chart:
        report.draw_chart(figures, engines, described, arguments.chart)


if __name__ == "__main__":
    main()
