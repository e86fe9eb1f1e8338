"""Checks that a model of your own follows the `decode.Model` protocol."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.progress import progress_bar
from jaxgen._core.types import Tree
from jaxgen._protocols.cache import Cache, PageTable
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import decoder_sites
from jaxgen._protocols.visit import SiteShapes, Visit, replacing, visits_for
from jaxgen.decode._engine.weights import merge, split
from jaxgen.decode._request.inputs import checked_model
from jaxgen.decode._scoring.score import score

__all__ = ["check_model"]

_BATCH = 3
_WIDTH = 3
_PAGE = 4
_LONGEST = 12
_SHORTEST = 6
_LONGEST_FOR_GRADIENTS = 64

# The parent of each beam: beams are swapped and duplicated, differently for each prompt.
_PARENTS = np.array([[1, 0, 0], [2, 2, 1], [2, 0, 1]], np.int32)


def check_model(model: Model, *, tolerance: float | None = None, progress: bool | None = None) -> None:
    """Runs a model on a few random tokens in every way that decoding does, and compares the logits.

    The reference is the uncached run: each whole sequence in one call, with no padding.

    | Check | What must hold |
    |---|---|
    | training mode | No part of the model is set to draw random numbers or to use the statistics of its batch. |
    | shapes | Logits are finite and `vocab_size` wide. The cache has the prompts first, and a call keeps its shapes. |
    | causality | A token does not change the logits before it. |
    | cache | Tokens fed one at a time, or several to each of a prompt's hypotheses, give the uncached logits. |
    | beams | After `Cache.follow`, each hypothesis continues from its parent. |
    | padding | Masked tokens, in a prompt, a source or a step, affect no other token's logits. |
    | row independence | A row's logits depend neither on the other rows' tokens nor on their lengths. |
    | prefixes | Rows go on as before after `Cache.take`, `place` into a larger cache, and `share_prefix`. |
    | rewind | If the cache can `rewind`, the tokens that it drops leave no trace. |
    | length | Unless `rope_switch_length` is set, no logit depends on how long the text will be. |
    | resizable cache | If that is set, the cache goes on after `with_more_slots`, and in the engine's pages. |
    | prompt count | If that is set, each prompt's logits stay the same when it gets several rows. |
    | sites | Each site is offered in its declared shape, and a block goes on with the value that replaces it. |
    | optional methods | Those that it defines, such as `call_compiled` and `call_sites`, agree with `__call__`. |
    | gradients | The gradient of `score` is finite, with padding and at the end of the position table. |

    Args:
        model: Any `decode.Model`, with random weights or trained ones.
        tolerance: The largest difference allowed, as a share of the largest logit. By default 1e-4, or 0.05 if the
            weights or the cache have fewer than 32 bits.
        progress: Whether to show which check has been reached. By default it does on a terminal or in a notebook.

    Raises:
        AssertionError: A check failed. The message starts with its name, and the rest are not run.
        TypeError: The model is not a `decode.Model`, or not a pytree.

    Example:
        ```python
        jaxgen.testing.check_model(models.from_function(lambda table, tokens: table[tokens], jnp.eye(16)))
        ```
    """
    model = checked_model(model)
    if not isinstance(getattr(model, "vocab_size", None), int | np.integer):
        raise AssertionError(f"shapes: {type(model).__name__} must set vocab_size to an int")
    if (length := min(_LONGEST, model.max_positions or _LONGEST)) < _SHORTEST:
        raise ValueError(f"check_model needs a model with at least {_SHORTEST} positions, got {model.max_positions}")
    if model.prompt_count not in (None, _BATCH):
        raise ValueError(f"check_model runs {_BATCH} prompts, and this model has values for {model.prompt_count}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, got {tolerance!r}")

    if path := _in_training_mode(model):
        raise AssertionError(f"training mode: {path} is set for training, so results would be noisy; call model.eval()")

    bar_options: dict[str, Any] = {"bar_format": "{n} comparisons{desc} [{elapsed}{postfix}]", "leave": False}
    with jax.default_matmul_precision("highest"), progress_bar(progress, None, "comparison", **bar_options) as bar:
        trial = _Trial(model, length)
        allowed = np.abs(trial.expected).max() * (trial.rounding() if tolerance is None else tolerance)
        for check, fault, actual, expected in trial.comparisons():
            if not (error := np.abs(actual - expected).max()) <= allowed:
                raise AssertionError(f"{check}: {fault} (logits differ by {error:.3g}, and {allowed:.3g} is allowed)")
            bar.update()
            bar.set_description_str(f", up to {check}")
        if path := trial.bad_gradient():
            raise AssertionError(f"gradients: the gradient of score is not finite in {path}")


def _in_training_mode(model: Model) -> str | None:
    """Names the first NNX module that has dropout or batch statistics turned on, if there is one."""
    found = []

    def look(node: object) -> bool:
        drops = getattr(node, "deterministic", None) is False and getattr(
            node, "rate", getattr(node, "dropout_rate", 1)
        )
        if drops or getattr(node, "use_running_average", None) is False:
            found.append(f"a {type(node).__name__}")
        return False

    jax.tree.leaves(model, is_leaf=look)
    return found[0] if found else None


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Right-padded tokens."""

    tokens: Int[np.ndarray, "batch length"]
    lengths: Any

    @property
    def mask(self) -> np.ndarray:
        return np.arange(self.tokens.shape[1]) < np.broadcast_to(self.lengths, _BATCH)[:, None]


class _Trial:
    """Random sequences and their uncached logits, with methods that compute the same logits through the cache."""

    def __init__(self, model: Model, length: int) -> None:
        self.model, self.rng = model, np.random.default_rng(0)
        self.length, self.half = length, length // 2
        self.tokens = self.draw(_BATCH, length)
        self.source = _Rows(self.draw(_BATCH, self.half, source=True), self.half)
        self.expected = self.uncached(self.tokens, self.source)
        if not np.isfinite(self.expected).all():
            raise AssertionError("shapes: the logits of an unpadded sequence are not finite")

    def comparisons(self) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
        """Each check's name, its failure message, and the two logits to compare. A check assumes earlier ones pass."""
        tokens, source, expected, half = self.tokens, self.source, self.expected, self.half
        prompts, steps = _Rows(tokens[:, :half], half), self.length - half

        other_end = np.concatenate([prompts.tokens, self.draw(_BATCH, steps)], axis=1)
        rewritten = self.uncached(other_end, source)
        yield "causality", "later tokens change earlier logits", rewritten[:, :half], expected[:, :half]

        # A model that mixes rows would also fail the cache's checks, with a misleading message, so this comes first.
        strangers = _Rows(self.among_strangers(source.tokens, source=True), half)
        moved = self.uncached(self.among_strangers(tokens), strangers)
        yield "row independence", "a row's logits change with the other rows' tokens", moved[1], expected[1]

        stepped = self.stepwise(prompts, source, tokens[:, half:])
        yield "cache", "tokens fed one at a time do not give the uncached logits", stepped, expected[:, half:]
        yield "cache", "hypotheses that share a prompt do not get their uncached logits", *self.candidates(prompts)
        yield "beams", "after Cache.follow, a hypothesis does not go on from its parent", *self.beams(prompts)

        short = half - 2
        wanted, rest = expected[:, short : short + steps], tokens[:, short : short + steps]
        padded = _Rows(np.concatenate([tokens[:, :short], self.draw(_BATCH, 2)], axis=1), short)
        yield "padding", "masked tokens after a prompt leave a trace", self.stepwise(padded, source, rest), wanted
        idled = self.stepwise(prompts, source, tokens[:, half:], idle=True)
        yield "padding", "a step whose token is masked leaves a trace", idled, expected[:, half:]
        if self.model.is_encoder_decoder:
            source = _Rows(np.concatenate([source.tokens, self.draw(_BATCH, 2, source=True)], axis=1), half)
            stepped = self.stepwise(prompts, source, tokens[:, half:])
            yield "padding", "masked tokens after a source leave a trace", stepped, expected[:, half:]

        # The middle row is unchanged; the others get new tokens, and are longer and shorter than it.
        prompts = _Rows(self.among_strangers(tokens[:, :half]), [half, short, short - 1])
        source = _Rows(self.among_strangers(source.tokens, source=True), [half + 2, half, half - 2])
        stepped = self.stepwise(prompts, source, self.among_strangers(rest))
        yield "row independence", "a row's logits change with the other rows' lengths", stepped[1], wanted[1]

        if self.model.prompt_count is not None:
            rows = np.arange(_BATCH).repeat(2)
            doubled = self.feed(self.empty(self.length, self.source).take(jnp.asarray(rows)), tokens[rows, None], 0)[0][
                :, 0
            ]
            yield "prompt count", "a prompt's rows do not all get its values", doubled, expected[rows]
        elif not self.model.is_encoder_decoder:
            rows = _PARENTS[0]
            kept = self.prefilled(_Rows(tokens[:, :half], half), self.source)
            cache = _moved(self.empty(self.length, self.source), kept, rows)
            went_on = self.feed(cache, tokens[rows, None, half:], half)[0][:, 0]
            yield "prefixes", "after Cache.take and Cache.place, a row does not go on", went_on, expected[rows, half:]
            cache = _shared(self.empty(self.length, self.source), kept, steps)
            went_on = self.feed(cache, tokens[[0] * _BATCH, None, half:], half)[0][:, 0]
            yield "prefixes", "after Cache.share_prefix, a row does not go on", went_on, expected[:1, half:]
        for check, fault, went_on in self.declared():
            yield check, fault, went_on, expected[:, half:]

    def declared(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """The logits of each row's second half, by each of the optional means that the model offers."""
        model, half, steps = self.model, self.half, self.length - self.half
        prompts, rest = _Rows(self.tokens[:, :half], half), self.tokens[:, None, half:]

        def prefilled(cache: Cache | None = None) -> Cache:
            cache = self.empty(self.length, self.source) if cache is None else cache
            return self.feed(cache, prompts.tokens[:, None], 0)[1]

        def goes_on(cache: Cache) -> np.ndarray:
            return self.feed(cache, rest, half)[0][:, 0]

        with contextlib.suppress(TypeError):  # A cache that cannot go back says so.
            _, cache = self.feed(_with_rewind_room(prefilled(), steps), self.draw(_BATCH, 1, steps), half)
            yield "rewind", "tokens that Cache.rewind has dropped leave a trace", goes_on(_rewind(cache, half))
        if model.rope_switch_length is None:
            cache = self.empty(self.length, self.source).expect(jnp.full(_BATCH, model.max_positions or 2**20))
            yield "length", "logits depend on the length of the text; set rope_switch_length", goes_on(prefilled(cache))
        if model.resizable_cache:
            cache = _grown(self.prefilled(prompts, self.source), steps)
            yield "resizable cache", "after Cache.with_more_slots, a row does not go on", goes_on(cache)
            yield "resizable cache", "in pages, a row does not go on", self.in_pages(prefilled())

        def by(call: Callable[..., Tree], tokens: Any = rest, cache: Cache | None = None) -> np.ndarray:
            positions = np.broadcast_to(np.arange(half, self.length, dtype=np.int32), rest.shape)
            hidden = call(tokens, positions, np.ones(rest.shape, bool), prefilled() if cache is None else cache)
            return _finite(_logits(model, hidden))[:, 0]

        def compiled(*given: Any) -> Tree:
            return model.call_compiled(*given, hidden=True)[0]

        differs = "{} does not agree with __call__".format
        yield "optional methods", differs("call_compiled"), by(compiled)
        if blocks := decoder_sites(model):
            name = "call_layers" if model.site_shapes is None else "call_sites"

            def visited(visits: list[Visit]) -> np.ndarray:
                return by(lambda ids, at, mask, cache: model.call_sites_compiled(ids, at, mask, cache, visits)[0])

            yield "optional methods", differs(name), _check_sites(blocks, visited, rest.shape, self.length)
            if model.hidden_state_widths is not None:
                widths = [own.get("input") for own in blocks]
                if widths != [(width,) for width in model.hidden_state_widths[:-1]]:
                    raise AssertionError(f"sites: hidden_state_widths needs the site 'input' of each block: {widths}")
        if model.encoder_site_shapes is not None:

            def encoded(visits: list[Visit]) -> np.ndarray:
                states = model.encode_sites(self.source.tokens, jnp.asarray(self.source.mask), visits)
                return goes_on(prefilled(model.init_cache(_BATCH, self.length, states)))

            went_on = _check_sites(model.encoder_site_shapes, encoded, (_BATCH, 1, half), half)
            yield "optional methods", "encode_sites does not agree with encode", went_on
        if model.lazy_fork is not None:
            cache = model.lazy_fork(self.prefilled(prompts, self.source), 1, steps)
            yield "optional methods", differs("lazy_fork"), by(compiled, cache=cache)
        with contextlib.suppress(TypeError):  # A model that takes no embeddings says so.
            yield "optional methods", differs("embeddings_for"), by(compiled, model.embeddings_for(jnp.asarray(rest)))

    def in_pages(self, cache: Cache) -> np.ndarray:
        """Feeds the second half as the engine would."""
        (state, layers), columns = split(cache), -(-self.length // _PAGE)
        # The pages are turned round, so that no row is where it was.
        layers = [jax.tree.map(lambda leaf: leaf[::-1], layer.to_pages(_PAGE)) for layer in layers]
        pages, logits = np.arange(_BATCH * columns, dtype=np.int32)[::-1].reshape(_BATCH, columns), []
        for position in range(self.half, self.length):
            table = PageTable(jnp.asarray(pages), jnp.asarray(pages[:, position // _PAGE, None]))
            cache = merge(state, [layer.with_table(table) for layer in layers])
            step, cache = self.feed(cache, self.tokens[:, None, position, None], position)
            state, layers = split(cache, state)
            logits.append(step[:, 0])
        return np.concatenate(logits, axis=1)

    def bad_gradient(self) -> str | None:
        """The path of a weight whose gradient is not finite, if there is one."""
        length = min(self.model.max_positions or _LONGEST, _LONGEST_FOR_GRADIENTS) - 1
        sizes = length, *[2] * ((self.model.prompt_count or 2) - 1)
        inputs = [row[:size] for row, size in zip(self.draw(len(sizes), length, source=True), sizes, strict=True)]
        paths, leaves = [path for path, _ in jax.tree.leaves_with_path(self.model)], jax.tree.leaves(self.model)
        floats = {at: leaf for at, leaf in enumerate(leaves) if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)}
        targets, structure = self.draw(len(sizes), 2), jax.tree.structure(self.model)

        def loss(floats: dict[int, Array], leaves: list[Array]) -> Array:
            model = jax.tree.unflatten(structure, [floats.get(at, leaf) for at, leaf in enumerate(leaves)])
            logprobs = score(model, inputs, targets).logprobs
            return jnp.where(jnp.isneginf(logprobs), 0, logprobs).sum()

        try:
            gradients = jax.jit(jax.grad(loss))(floats, leaves)
        except (ValueError, NotImplementedError) as error:
            if re.search("differentiation|JVP", str(error), re.IGNORECASE):  # Such a model can still decode.
                return None
            raise
        return next((jax.tree_util.keystr(paths[at]) for at, x in gradients.items() if not np.isfinite(x).all()), None)

    def uncached(self, tokens: np.ndarray, source: _Rows) -> Float[np.ndarray, "batch length vocab"]:
        return self.feed(self.empty(self.length, source), tokens[:, None], 0)[0][:, 0]

    def stepwise(self, prompts: _Rows, source: _Rows, tokens: np.ndarray, idle: bool = False) -> np.ndarray:
        cache, logits = _fork(self.prefilled(prompts, source), 1, tokens.shape[1], False), []
        for index, column in enumerate(tokens.T):
            position = np.add(prompts.lengths, index)
            if idle:  # Feed a padding token first. It must have no effect, even at a position past the table.
                beyond = self.model.max_positions if index % 2 and self.model.max_positions else position
                _, cache = self.feed(cache, self.draw(_BATCH, 1, 1), beyond, mask=False)
            step, cache = self.feed(cache, column[:, None, None], position)
            logits.append(step[:, 0])
        return np.concatenate(logits, axis=1)

    def candidates(self, prompts: _Rows) -> tuple[np.ndarray, np.ndarray]:
        tokens = self.draw(_BATCH, _WIDTH, self.length - self.half)
        cache = _fork(self.prefilled(prompts, self.source), _WIDTH, tokens.shape[2], False)
        return self.feed(cache, tokens, self.half)[0], self.continuations(prompts.tokens, tokens)

    def beams(self, prompts: _Rows) -> tuple[np.ndarray, np.ndarray]:
        if self.model.is_encoder_decoder:  # Its beam search starts with an empty decoder cache.
            prompts = _Rows(prompts.tokens[:, :0], 0)
        tokens = self.draw(_BATCH, _WIDTH, self.length - prompts.lengths)
        logits = np.zeros((*tokens.shape, self.model.vocab_size), np.float32)
        cache = _fork(self.prefilled(prompts, self.source), _WIDTH, tokens.shape[2], True)
        for index in range(tokens.shape[2]):
            logits[:, :, index, None], cache = self.feed(cache, tokens[:, :, index, None], prompts.lengths + index)
            parents = np.roll(_PARENTS, index, axis=0)
            cache = _follow(cache, parents)
            for history in (tokens, logits):
                history[:, :, : index + 1] = history[np.arange(_BATCH)[:, None], parents, : index + 1]
        return logits, self.continuations(prompts.tokens, tokens)

    def continuations(self, prompts: np.ndarray, tokens: Int[np.ndarray, "batch n new"]) -> np.ndarray:
        """The uncached logits of each hypothesis's own tokens."""
        sequences = [np.concatenate([prompts, tokens[:, n]], axis=1) for n in range(_WIDTH)]
        return np.stack([self.uncached(one, self.source)[:, prompts.shape[1] :] for one in sequences], axis=1)

    def empty(self, slots: int, source: _Rows) -> Cache:
        cache = _empty(self.model, source.tokens, source.mask, slots)
        if not isinstance(cache, Cache) or any(leaf.shape[:1] != (_BATCH,) for leaf in jax.tree.leaves(cache)):
            raise AssertionError(
                f"shapes: init_cache must return a decode.Cache whose every array has the {_BATCH} prompts on its first"
                f" axis, got {_layout(cache)}"
            )
        return cache

    def prefilled(self, prompts: _Rows, source: _Rows) -> Cache:
        cache = self.empty(prompts.tokens.shape[1], source)
        return self.feed(cache, prompts.tokens[:, None], 0, prompts.mask[:, None])[1] if prompts.tokens.size else cache

    def feed(
        self, cache: Cache, tokens: np.ndarray, start: np.ndarray | int, mask: np.ndarray | bool = True
    ) -> tuple[np.ndarray, Cache]:
        positions = np.reshape(start, (-1, 1, 1)) + np.arange(tokens.shape[2])
        positions, mask = (np.broadcast_to(array, tokens.shape) for array in (positions.astype(np.int32), mask))
        logits, after = _call(self.model, tokens, positions, mask, cache)
        if logits.shape != (shape := (*tokens.shape, self.model.vocab_size)):
            raise AssertionError(f"shapes: tokens of shape {tokens.shape} need logits of {shape}, got {logits.shape}")
        if len({jax.tree.structure(after), jax.tree.structure(cache)}) > 1 or _layout(after) != _layout(cache):
            raise AssertionError(f"shapes: a call turned the cache {_layout(cache)} into {_layout(after)}")
        return _finite(logits), after

    def draw(self, *shape: int, source: bool = False) -> np.ndarray:
        vocab_size = (source and self.model.source_vocab_size) or self.model.vocab_size
        return self.rng.integers(vocab_size, size=shape, dtype=np.int32)

    def among_strangers(self, rows: np.ndarray, source: bool = False) -> np.ndarray:
        """Keeps the middle row, and replaces the other rows' tokens with random ones."""
        return np.where(np.arange(_BATCH)[:, None] == 1, rows, self.draw(*rows.shape, source=source))

    def rounding(self) -> float:
        """The default tolerance, from the narrowest dtype in the weights and the cache."""
        arrays = jax.tree.leaves((self.model, self.empty(self.length, self.source)))
        dtypes = {array.dtype for array in arrays if hasattr(array, "dtype")}
        return 0.05 if any(jnp.issubdtype(dtype, jnp.number) and dtype.itemsize < 4 for dtype in dtypes) else 1e-4


def _check_sites(
    blocks: Sequence[SiteShapes], run: Callable[[list[Visit]], np.ndarray], rows: tuple[int, ...], keys: int
) -> np.ndarray:
    """Reads every site, and spoils each in turn with NaN. It returns the logits of `run` with none spoilt."""
    layers = {site: [at for at, own in enumerate(blocks) if site in own] for own in blocks for site in own}
    patterns = {site: keys for site in layers if site.endswith("pattern")}
    replaceable = [site for site in layers if site != "input" and site not in patterns]

    def visited(spoilt: tuple[str, int] | None) -> tuple[list[Visit], np.ndarray]:
        visits = visits_for(len(blocks), layers, patterns)
        for site in replaceable:
            added = np.array([np.nan if (site, at) == spoilt else 0 for at in range(len(blocks))], np.float32)
            visits = replacing(visits, site, jax.tree_util.Partial(_add, jnp.asarray(added)), layers[site])
        return visits, run(visits)

    visits, logits = visited(None)
    for at, (own, visit) in enumerate(zip(blocks, visits, strict=True)):
        for site, shape in own.items():
            shape = (*rows, shape[0], keys) if site in patterns else (*rows, *shape)
            if site in visit.found and (got := visit.found[site].shape) != shape:
                raise AssertionError(f"sites: block {at} must offer {site!r} in the shape {shape}, got {got}")
            if site not in visit.found and site != "block":  # A `call_layers` that scans cannot hand that out.
                raise AssertionError(f"sites: block {at} declares {site!r}, and does not pass it to its visit")
            if site in replaceable and not np.isnan(visited((site, at))[1]).any():
                raise AssertionError(f"sites: block {at} does not go on with what replaces {site!r}")
    return logits


def _add(amounts: Array, value: Array, layer: Array) -> Array:
    return value + amounts[layer].astype(value.dtype)


def _finite(logits: Array) -> np.ndarray:
    """A model may rule tokens out with -inf, which cannot be subtracted."""
    return np.where(np.isneginf(values := np.asarray(logits)), 0, values)


def _layout(cache: Cache) -> str:
    return f"{type(cache).__name__}({', '.join(f'{a.dtype}{list(a.shape)}' for a in jax.tree.leaves(cache))})"


@functools.partial(jax.jit, static_argnames="slots")
def _empty(model: Model, source: Array, mask: Array, slots: int) -> Cache:
    return model.init_cache(_BATCH, slots, model.encode(source, mask) if model.is_encoder_decoder else None)


@jax.jit
def _call(model: Model, tokens: Array, positions: Array, mask: Array, cache: Cache) -> tuple[Array, Cache]:
    hidden, cache = model(tokens, positions, mask, cache)
    return model.logits(hidden).astype(jnp.float32), cache


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _fork(cache: Cache, width: int, slots: int, reorders: bool) -> Cache:
    return cache.fork(width, slots, reorders)


@jax.jit
def _follow(cache: Cache, parents: Array) -> Cache:
    return cache.follow(parents)


@jax.jit
def _moved(empty: Cache, cache: Cache, rows: Array) -> Cache:
    return empty.place(0, cache.take(rows))


@functools.partial(jax.jit, static_argnums=2)
def _shared(empty: Cache, cache: Cache, slots: int) -> Cache:
    return cache.take(jnp.zeros(1, jnp.int32)).share_prefix(empty, slots)


@functools.partial(jax.jit, static_argnums=1)
def _with_rewind_room(cache: Cache, tokens: int) -> Cache:
    return cache.with_rewind_room(tokens)


@jax.jit
def _rewind(cache: Cache, length: int) -> Cache:
    return cache.rewind(jnp.full(_BATCH, length, jnp.int32))


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, slots: int) -> Cache:
    return cache.with_more_slots(slots)


@jax.jit
def _logits(model: Model, hidden: Tree) -> Array:
    return model.logits(hidden).astype(jnp.float32)
