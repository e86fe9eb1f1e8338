"""Text in, text out: `Pipeline`, and what it returns."""

from jaxgen.text._engine import Engine, EngineClosedError
from jaxgen.text._pipeline import Pipeline, Session
from jaxgen.text._prompts.episodes import Episode
from jaxgen.text._prompts.forms import PromptError
from jaxgen.text._results import GeneratedText, PipelineOutput, ScoredText, Segment, TextChunk, Transcription
from jaxgen.text._stop_strings import stop_strings

__all__ = [
    "Engine",
    "EngineClosedError",
    "Episode",
    "GeneratedText",
    "Pipeline",
    "PipelineOutput",
    "PromptError",
    "ScoredText",
    "Segment",
    "Session",
    "TextChunk",
    "Transcription",
    "stop_strings",
]
