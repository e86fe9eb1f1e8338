"""The commands and their flags."""

import argparse
import contextlib
import difflib
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxgen.config._fields import DEFAULTS, SUPPORTED

_HELP = {
    "max_new_tokens": "the most tokens to add (default: the checkpoint's, else 256 within the model's context)",
    "max_length": "the most tokens, the prompt's included",
    "min_new_tokens": "ban the end token until this many are made",
    "do_sample": "draw each token instead of taking the likeliest",
    "num_beams": "search with this many beams",
    "num_return_sequences": "results per prompt",
    "length_penalty": "a beam's score is its total over its length to this power",
    "early_stopping": "when beam search ends: true, false or never",
    "temperature": "divide the logits by this when sampling",
    "top_k": "sample among this many tokens; 0 for all (default: 50)",
    "top_p": "sample among the likeliest tokens that add up to this probability",
    "min_p": "sample among the tokens at least this likely, relative to the likeliest",
    "repetition_penalty": "above 1, discourage tokens that have occurred",
    "presence_penalty": "subtract this from each token that has been generated",
    "frequency_penalty": "subtract this for each time that a token has been generated",
    "dry": "penalise long repeats: MULTIPLIER[,BASE[,ALLOWED_LENGTH]], or JSON that may list breakers too",
    "top_n_sigma": "sample among the logits within this many standard deviations of the highest",
    "p_less": "sample among the tokens at least as likely as two draws are to agree",
    "xtc": "PROBABILITY,THRESHOLD: that often, ban all but the least likely of the tokens above the threshold",
    "no_repeat_ngram_size": "never repeat this many tokens in a row",
    "guidance_scale": "above 1, favour what the prompt makes likelier than the negative prompt does",
    "output_hidden_states": "add every layer's hidden states to --json",
    "output_attentions": "add every layer's attention weights to --json",
    "output_scores": "add the processed logits to --json",
    "output_logits": "add the raw logits to --json",
    "prompt_lookup_num_tokens": "guess this many tokens ahead by copying from the prompt",
}
_SHOW_SCORES = "show each token's probability; on a terminal, in colour"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}

CONFIG_FLAGS = [name for name in SUPPORTED if name != "stop_strings"]
SHARED_FLAGS = ("batch_size", "top_logprobs", "src_lang", "tgt_lang")
"""The flags that `generate` and `score` both pass to the pipeline unchanged."""


class UsageError(Exception):
    """The arguments cannot be understood."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top = _Parser(prog="jaxgen", description="Generate and score text with a transformers checkpoint, in JAX.")
    commands = top.add_subparsers(title="commands", metavar="{generate,chat,score,transcribe,serve}", required=True)
    for name, arguments, summary, add_flags in (
        ("generate", "MODEL [PROMPT]", "Continue or answer prompts.", _generate_flags),
        ("chat", "MODEL", "Talk with a model. Ctrl-C ends an answer, and Ctrl-D the chat.", _chat_flags),
        ("score", "MODEL [TEXT]", "Give the log-probability and perplexity of texts.", _score_flags),
        ("transcribe", "FILE", "Write down the speech in a sound file, with Whisper.", _transcribe_flags),
        ("serve", "MODEL", "Serve a model over HTTP, with OpenAI's protocol.", _serve_flags),
    ):
        usage = f"jaxgen {name} {arguments} [flags]"
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        command.set_defaults(command=name)
        add_flags(command)
    if not argv or argv[0] not in commands.choices:
        return top.parse_args(argv[:1])

    # Only `parse_intermixed_args` finds a prompt that comes after a flag, but it supports neither subcommands nor "--".
    command = commands.choices[argv[0]]
    end = argv.index("--") if "--" in argv else len(argv)
    args, extra = command.parse_known_intermixed_args(argv[1:end])
    literal = list(argv[end + 1 :])
    if literal and getattr(args, "text", "") is None:
        args.text = literal.pop(0)
    extra += literal
    if extra:
        raise UsageError(_unexpected(extra, re.findall(r"--[\w-]+", command.format_help())))
    if getattr(args, "top_logprobs", None) and not args.json and args.output is None:
        raise UsageError("--top-logprobs needs --json or --output")
    if getattr(args, "resume", False) and args.output is None:
        raise UsageError("--resume needs --output")
    if getattr(args, "image", None):
        args.vision = args.chat = True
    return args


def _unexpected(extra: list[str], flags: list[str]) -> str:
    if (flag := next((word for word in extra if word.startswith("-")), None)) is None:
        return f"unexpected argument {extra[0]!r}; put a text that has spaces in quotes"
    nearest = difflib.get_close_matches(flag.partition("=")[0], flags, 1)
    return f"unknown flag {flag}" + "".join(f"; did you mean {match}?" for match in nearest)


def _shared_flags(command: argparse.ArgumentParser, noun: str) -> None:
    _model_flags(command)
    command.add_argument(
        "text", metavar=noun.upper(), nargs="?", help=f"one {noun}; without it, --input or standard input is read"
    )

    add = command.add_argument_group("input and output").add_argument
    add("--input", metavar="FILE", help=f"one {noun} per line, as text or JSON Lines; - is standard input")
    add("--input-format", choices=("text", "jsonl"), help="default: by the file's extension, else by how it starts")
    add("--chat", action="store_true", help="send each prompt as a user's message, through the chat template")
    add("--json", action="store_true", help="write one line of JSON for each result, as it finishes")
    add("--output", metavar="FILE", help="write those lines to this file, which must be new or empty")
    add("--resume", action="store_true", help="do only what the file of --output lacks")
    add("--same-model", action="store_true", help="resume a file from an earlier jaxgen, whose model cannot be checked")
    add("--show-scores", action="store_true", help=_SHOW_SCORES)
    progress = "show a progress bar on standard error (default: on a terminal, for several lines)"
    add("--progress", action=argparse.BooleanOptionalAction, help=progress)
    add("--top-logprobs", metavar="N", type=_at_least(1), help="add this many of the likeliest tokens to --json")
    add("--batch-size", metavar="N", type=_at_least(1), help=f"the most {noun}s that run at once (default: 16)")
    _language_flags(add)


def _language_flags(add: Callable[..., object]) -> None:
    add("--src-lang", metavar="CODE", help="the language of the input, for mBART, M2M100 and NLLB")
    add("--tgt-lang", metavar="CODE", help="the language of the output")


def _model_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add = command.add_argument_group("model").add_argument
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "auto"),
        help="default: float32; auto is the checkpoint's own",
    )
    add("--quantize", choices=("int8", "int4"), help="store the weights in 8 or 4 bits")
    add("--cache-dtype", choices=("int8",), help="keep the KV cache in 8 bits")
    add("--revision", metavar="NAME", help="a branch, tag or commit on the Hub")
    add("--subfolder", metavar="NAME", help="where in the repository or folder the model is")
    add("--cache-dir", metavar="FOLDER", help="where downloads are kept")
    add("--adapter", metavar="NAME", help="LoRA factors to add: a PEFT folder, or a name on the Hub")
    add("--bridge", action="store_true", default=None, help="run transformers' own definition of the model")
    add("--vision", action="store_true", default=None, help="load the image encoder too")

    add = command.add_argument_group("chat template").add_argument
    add("--tools", metavar="JSON", help="a list of the tools' JSON schemas: a file, or JSON itself")
    add("--chat-template-kwargs", metavar="JSON", help='its other variables, such as {"enable_thinking": false}')


def _generate_flags(command: argparse.ArgumentParser) -> None:
    _shared_flags(command, "prompt")
    command.add_argument("--include-prompt", action="store_true", help="start each text with its prompt")
    image = "show this image before each prompt; implies --vision and --chat; may be repeated"
    command.add_argument("--image", metavar="FILE", action="append", help=image)
    _generation_flags(command)


def _transcribe_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help="WAV, FLAC, Ogg or MP3, of any length and sampling rate")
    add("--model", default="openai/whisper-tiny", help="a name on the Hub, or a folder (default: openai/whisper-tiny)")
    add("--language", metavar="CODE", help="such as en or de (default: detected)")
    add("--task", choices=("transcribe", "translate"), help="translate gives the text in English")
    add("--srt", action="store_true", help="write subtitles, with their times")
    add("--num-beams", metavar="N", type=_at_least(1), help=_HELP["num_beams"])
    add("--dtype", choices=("float32", "bfloat16", "float16", "auto"), help="default: float32")
    add("--quantize", choices=("int8", "int4"), help="store the weights in 8 or 4 bits")


def _chat_flags(command: argparse.ArgumentParser) -> None:
    _model_flags(command)
    command.add_argument("--system", metavar="TEXT", help="a system message to begin the chat with")
    command.add_argument("--show-scores", action="store_true", help=_SHOW_SCORES)
    _generation_flags(command)


def _serve_flags(command: argparse.ArgumentParser) -> None:
    _model_flags(command)
    command.set_defaults(chat=False)
    add = command.add_argument_group("server", "The flags for generation are defaults for requests.").add_argument
    add("--host", metavar="ADDRESS", default="127.0.0.1", help="where to listen (default: 127.0.0.1)")
    add("--port", metavar="N", type=_at_least(0), default=8000, help="default: 8000; 0 for any that is free")
    add("--api-key", metavar="KEY", help="what clients must send as a bearer token (default: JAXGEN_API_KEY)")
    add("--served-model-name", metavar="NAME", help="the model that clients ask for (default: MODEL)")
    add("--batch-size", metavar="N", type=_at_least(1), help="the most prompts that run at once (default: 16)")
    add("--cache-tokens", metavar="N", type=_at_least(1), help="the most tokens in all caches (default: what fits)")
    add("--max-queue", metavar="N", type=_at_least(1), help="the most results that run or wait (default: 1024)")
    add("--lora", metavar="NAME=ADAPTER", action="append", help="also serve this adapter, as the model NAME")
    add("--warm-up", action="store_true", default=None, help="compile before listening")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--allowed-origins", metavar="URL", help="the web pages that may call it (default: none)", **several)
    add("--allowed-hosts", metavar="NAME", help="the names that clients may call it by, beside localhost", **several)
    _language_flags(add)
    _generation_flags(command)


def _generation_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("generation").add_argument
    add("--config", metavar="FILE", help="a generation config in JSON, or a folder that has one; flags override it")
    add("--seed", metavar="N", type=int, help="makes sampling repeatable")
    stop = r"end a result at this string, in which \n, \r, \t and \\ are escapes; may be repeated"
    add("--stop", "--stop-strings", metavar="TEXT", type=_unescaped, action="append", help=stop)
    add("--bad-words", metavar="WORD", nargs="+", action="extend", help="ban these words")
    add("--negative-prompt", metavar="TEXT", help="what --guidance-scale steers away from; in a chat, a user's message")
    add("--skip-special-tokens", action=argparse.BooleanOptionalAction, help="leave them out of the text (the default)")
    add("--draft-model", metavar="MODEL", help="a small model with the same tokenizer, to guess tokens ahead")
    add("--num-assistant-tokens", metavar="N", type=_at_least(1), help="how many tokens the draft model guesses")

    add = command.add_argument_group("constraints").add_mutually_exclusive_group().add_argument
    add("--choices", metavar="TEXT", nargs="+", action="extend", help="the text must be one of these")
    add("--regex", metavar="PATTERN", help="the text must match this")
    add("--json-schema", metavar="SCHEMA", help="the text must be JSON that fits this schema: a file, or JSON itself")
    add("--grammar", metavar="FILE", help="the text must follow the grammar in this file, in Lark's syntax or GBNF")

    about = "As in transformers' GenerationConfig. Write a list as JSON, or as ids with commas between them."
    add = command.add_argument_group("generation config", about).add_argument
    for name in CONFIG_FLAGS:
        value: dict[str, Any] = {"type": functools.partial(_field, name), "metavar": "X"}
        if name == "early_stopping":
            value |= {"nargs": "?", "const": True}
        elif isinstance(DEFAULTS[name], bool):
            value = {"action": argparse.BooleanOptionalAction}
        add(flag_of(name), help=_HELP.get(name), **value)


def _score_flags(command: argparse.ArgumentParser) -> None:
    _shared_flags(command, "text")
    add = command.add_argument_group("scoring").add_argument
    add("--prompt", metavar="TEXT", help="score each text as a continuation of this prompt, or as the output for it")
    add("--window", metavar="N", type=_at_least(2), help="tokens seen at once in a long text (default: the context)")
    add("--stride", metavar="N", type=_at_least(1), help="how far the window moves each time (default: half of it)")


def _field(name: str, text: str) -> Any:
    """Parses a flag's text as the generation config's field `name`, with the checks that a config file gets."""
    readers: list[Callable[[str], Any]] = [
        int,
        float,
        json.loads,
        lambda t: json.loads(t.lower()),
        lambda t: json.loads(f"[{t}]"),
    ]
    value: Any = text
    for read in readers:
        with contextlib.suppress(ValueError):
            value = read(text)
            break
    try:
        return SUPPORTED[name][0](value)
    except TypeError as allowed:
        raise argparse.ArgumentTypeError(f"must be {allowed}, got {text!r}") from None


def _at_least(minimum: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, got {text!r}")
        return int(text)

    return read


def _unescaped(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], text)
