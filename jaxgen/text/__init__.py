"""Text in, text out: `Pipeline`, and what it returns."""

from jaxgen.text._pipeline import Pipeline
from jaxgen.text._prompts import PromptError
from jaxgen.text._results import GeneratedText, PipelineOutput, ScoredText, TextChunk
from jaxgen.text._session import Session

__all__ = ["GeneratedText", "Pipeline", "PipelineOutput", "PromptError", "ScoredText", "Session", "TextChunk"]
