"""Generating, streaming and scoring, for any model that implements `Model`."""

from jaxgen._protocols.cache import Cache, PageTable
from jaxgen._protocols.images import ImageVectors, Mixed
from jaxgen._protocols.model import Model
from jaxgen._protocols.variants import ByRow, Change
from jaxgen._protocols.visit import Visit
from jaxgen._protocols.wrapper import ModelWrapper
from jaxgen.decode._activations import activations
from jaxgen.decode._decoding.results import Generation, Step, StepInfo
from jaxgen.decode._decoding.state import State, finalize
from jaxgen.decode._engine.engine import Engine, Update
from jaxgen.decode._engine.runner import EngineStats
from jaxgen.decode._generate import generate, init, step
from jaxgen.decode._generate_many import generate_many
from jaxgen.decode._prefilling.prefill import prefill
from jaxgen.decode._request.drafts import Draft, DraftModel, PromptLookup
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._scoring.classify import classify
from jaxgen.decode._scoring.results import Scores
from jaxgen.decode._scoring.score import score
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
from jaxgen.strategies._stopping import StoppingRule, low_confidence

__all__ = [
    "Beam",
    "ByRow",
    "Cache",
    "Change",
    "DiverseBeam",
    "Draft",
    "DraftModel",
    "Engine",
    "EngineStats",
    "FinishReason",
    "Frontier",
    "Generation",
    "Greedy",
    "Hypotheses",
    "ImageVectors",
    "Mixed",
    "Model",
    "ModelWrapper",
    "PageTable",
    "Particles",
    "Prefix",
    "PromptLookup",
    "Sample",
    "Scores",
    "State",
    "Step",
    "StepInfo",
    "StochasticBeam",
    "StoppingRule",
    "Strategy",
    "Stream",
    "Update",
    "Visit",
    "activations",
    "classify",
    "finalize",
    "generate",
    "generate_many",
    "init",
    "low_confidence",
    "prefill",
    "score",
    "step",
    "stream",
]
