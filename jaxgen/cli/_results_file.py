"""The file of `--output`, from which `--resume` learns what is done.

Each line has digests of the job that wrote it, so the file needs no other beside it, and may be sorted or cut.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from jaxgen._core.errors import writing_to
from jaxgen._core.json import Json
from jaxgen.cli._input import Entry
from jaxgen.cli._output import WRITING

if TYPE_CHECKING:
    from jaxgen.text import Pipeline

_LINE_START = b'{"prompt_index": '
_OTHER = {"input": "another input", "settings": "other settings", "model": "another model, dtype or tokenizer"}

_FORMAT = 2
"""Format 1 has no such key, and its digest of the model covers only a part of the weights."""

_PLACES = ("_name_or_path", "base_model_name_or_path", "revision", "transformers_version", "peft_version")
"""The keys of a config that say where it comes from, and change no result."""


class ResultsFile:
    """Reads what an earlier run wrote, and appends the rest. It changes nothing until `begin` has passed."""

    def __init__(self, file: BinaryIO, name: str, job: dict[str, str]) -> None:
        self._file, self._name, self._job = file, name, job
        self._written: dict[int, set[int]] = collections.defaultdict(set)
        self._counts: dict[int, int] = {}
        self._models: dict[str, int] = {}  # The first line that each has made.
        self._unchecked: int | None = None  # The first line whose model cannot be checked.
        self._end = 0
        file.seek(0)
        for number, line in enumerate(file, 1):
            self._read(number, line)

    def missing(self, prompts: int) -> list[int]:
        """The indices of the prompts that lack a result."""
        return [index for index in range(prompts) if len(self._written.get(index, ())) < self._counts.get(index, 1)]

    def begin(self, pipe: "Pipeline", args: argparse.Namespace, prompts: int) -> None:
        """Checks the model, and drops a last line that was cut short."""
        if self._unchecked is not None and self.missing(prompts) and not args.same_model:
            raise ValueError(
                f"{self._name}, line {self._unchecked}: this result is from an earlier jaxgen, which did not record "
                "enough to tell its model from another. If the weights, config and tokenizer have not changed since, "
                "add --same-model; otherwise name another --output"
            )
        self._job["model"] = _model_digest(pipe, args)
        for model, number in self._models.items():
            self._require_same(number, "model", model)
        self._file.truncate(self._end)
        self._file.seek(max(self._end - 1, 0))
        if self._file.read(1) not in (b"", b"\n"):
            self._append("\n")

    def write(self, records: Sequence[dict[str, Any]]) -> None:
        """Takes all of one prompt's results, and appends those that the file lacks."""
        job, written = (
            {**self._job, "results": len(records), "format": _FORMAT},
            self._written.get(records[0]["prompt_index"], ()),
        )
        self._append(
            "".join(json.dumps({**one, "job": job}) + "\n" for n, one in enumerate(records) if n not in written)
        )

    def _append(self, text: str) -> None:
        with WRITING, writing_to(self._name):
            self._file.write(text.encode())
            self._file.flush()

    def _read(self, number: int, line: bytes) -> None:
        if line.strip():
            try:
                record = json.loads(line)
                index, job = record["prompt_index"], record["job"]
                digests = {part: str(job[part]) for part in _OTHER}
                self._counts[index] = int(job["results"])
                self._written[index].add(record.get("sequence_index", 0))
            except (ValueError, TypeError, KeyError):
                # After a crash of the machine, a file may also end in zero bytes.
                if not line.endswith(b"\n") and _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)]):
                    return
                raise ValueError(f"{self._name}, line {number}: it is no result that --output wrote") from None
            for part in ("input", "settings"):
                self._require_same(number, part, digests[part])
            if job.get("format", 1) not in (1, _FORMAT):
                raise ValueError(f"{self._name}, line {number}: it is in format {job['format']}; upgrade jaxgen")
            if "format" in job:
                self._models.setdefault(digests["model"], number)
            else:
                self._unchecked = self._unchecked or number
        self._end += len(line)

    def _require_same(self, number: int, part: str, digest: str) -> None:
        if digest != self._job[part]:
            advice = "resume with the command that wrote it, or name another --output"
            raise ValueError(f"{self._name}, line {number}: this result is from {_OTHER[part]}; {advice}")


@contextlib.contextmanager
def results_file(
    args: argparse.Namespace, entries: Sequence[Entry], arguments: Mapping[str, Json]
) -> Iterator[ResultsFile]:
    """Opens `--output` for a job with these arguments of the pipeline."""
    path = Path(args.output).expanduser()
    if args.output == "-" or (path.exists() and not path.is_file()):
        raise ValueError(f"--output must be a file, and {args.output} is none; --json writes to standard output")
    settings = {name: value for name, value in sorted(arguments.items()) if name != "batch_size"}
    job = {"input": _digest(*map(Entry.content, entries)), "settings": _digest(args.command, settings)}
    with contextlib.ExitStack() as stack:
        try:
            file = path.open("a+b")
        except OSError as error:
            raise ValueError(f"--output {args.output} cannot be written: {error.strerror}") from None
        stack.callback(writing_to(args.output)(file.close))  # It tries again to write what a full disk has refused.
        _lock(file, args.output)
        if not args.resume and file.seek(0, os.SEEK_END):
            raise ValueError(f"--output {args.output} is not empty: pass --resume to go on with it, or delete it")
        yield ResultsFile(file, args.output, job)


def _lock(file: BinaryIO, name: str) -> None:
    """The lock is on the file itself, and ends with the process however that ends."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"--output {name} is being written by another run") from None
        except OSError:  # Some clusters' file systems have no locks.
            pass


def _digest(*values: object) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for value in values:
        digest.update(value if isinstance(value, bytes) else json.dumps(value, default=str).encode())
    return digest.hexdigest()


def _model_digest(pipe: "Pipeline", args: argparse.Namespace) -> str:
    """All that decides a result. A name would not do: folders move, and training saves over them."""
    import jax
    import numpy as np

    weights, tokenizer = hashlib.sha256(), pipe.tokenizer
    for weight in map(np.ascontiguousarray, jax.tree.leaves(pipe.model)):
        weights.update(weight.reshape(-1).view(np.uint8).data)
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = sorted(tokenizer.get_vocab().items())
    names = "chat_template", "response_template", "special_tokens_map", "clean_up_tokenization_spaces"
    habits = [getattr(tokenizer, name, None) for name in names]
    if pipe.processor is not None:
        habits += [pipe.processor.image_processor.to_json_string(), pipe.model.origin.with_vision]  # type: ignore[attr-defined]
    settings = sorted(pipe.model.generation_config.items()), pipe.model.cache_dtype, _configs(pipe, args)
    return _digest(weights.digest(), rules, habits, settings)


def _configs(pipe: "Pipeline", args: argparse.Namespace) -> list[Json]:
    """The configs of the model and of any adapter."""
    from jaxgen.models._checkpoints.files import Files
    from jaxgen.models._lora.peft import CONFIG

    files = Files(args.model, args.revision, args.subfolder or "", cache_dir=args.cache_dir)
    own = files.json("config.json") if args.bridge else json.loads(pipe.model.origin.config)  # type: ignore[attr-defined]
    adapter = (files if args.adapter is None else Files(args.adapter, cache_dir=args.cache_dir)).json(CONFIG)
    return [sorted(item for item in (config or {}).items() if item[0] not in _PLACES) for config in (own, adapter)]
