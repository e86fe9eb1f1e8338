"""Generating, streaming and scoring, for any model that implements `Model`."""

from jaxgen._cache import Cache
from jaxgen._model import Model
from jaxgen.decode._drafts import DraftModel, PromptLookup
from jaxgen.decode._generate import finalize, generate, init, step
from jaxgen.decode._generate_many import generate_many
from jaxgen.decode._plan import Draft
from jaxgen.decode._prefill import prefill
from jaxgen.decode._prefix import Prefix
from jaxgen.decode._results import Generation, Step, StepInfo
from jaxgen.decode._score import score
from jaxgen.decode._scores import Scores
from jaxgen.decode._state import State
from jaxgen.decode._stream import Stream, stream
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._beam import Beam
from jaxgen.strategies._diverse_beam import DiverseBeam
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._greedy import Greedy
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.strategies._particles import Particles
from jaxgen.strategies._sample import Sample
from jaxgen.strategies._stochastic_beam import StochasticBeam

__all__ = [
    "Beam",
    "Cache",
    "DiverseBeam",
    "Draft",
    "DraftModel",
    "FinishReason",
    "Frontier",
    "Generation",
    "Greedy",
    "Hypotheses",
    "Model",
    "Particles",
    "Prefix",
    "PromptLookup",
    "Sample",
    "Scores",
    "State",
    "Step",
    "StepInfo",
    "StochasticBeam",
    "Strategy",
    "Stream",
    "finalize",
    "generate",
    "generate_many",
    "init",
    "prefill",
    "score",
    "step",
    "stream",
]
