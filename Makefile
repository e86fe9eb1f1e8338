# Each target sets up what it needs in a virtual environment.
SHELL = bash
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WORKERS ?= 2
# Packages are installed without bytecode, and many tests start a process. Each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint test-slow test-strict test-tunix test-wheel benchmark check-gpu check-tpu docs

DEMO_MODEL = HuggingFaceTB/SmolLM2-135M-Instruct

demo: $(VENV)/.installed
	$(BIN)/jaxgen generate $(DEMO_MODEL) "Why is the sky blue? Answer in one sentence." --chat --max-new-tokens 48 --show-scores
	$(BIN)/jaxgen generate $(DEMO_MODEL) "The best way to learn a language is" --num-beams 4 --num-return-sequences 4 --max-new-tokens 12
	$(BIN)/jaxgen score $(DEMO_MODEL) "The capital of France is Paris." --show-scores

# These run with the shapes in the annotations checked, and with the compiler optimising as it does for users.
STRICT = tests/strategies/test_{beam,particles}.py tests/constraints/test_composition.py tests/text/test_session.py \
	tests/decode/{test_generate,scoring/test_score}_parity.py tests/transforms/test_formulas.py \
	tests/models/kernels/test_{attend,narrow_weights}.py tests/models/formats/test_int8_parity.py \
	tests/models/architectures/test_encoder_decoders_parity.py
# These run again on the built wheel, with a newer Python and JAX. `make test-slow` runs all of the core there.
ON_WHEEL = tests/config tests/strategies/test_{greedy,sample}.py tests/decode/test_{stream,tracing}.py \
	tests/decode/decoding/test_compiled.py tests/models/kernels/{test_narrow_weights,hopper_checks}.py \
	tests/models/{checkpoints/test_load,checkpoints/test_save,layers/test_experts}.py

# These touch every package, against their oracles where they have one.
QUICK = tests/config tests/transforms/test_{samplers,truncation}.py tests/strategies/test_{greedy,sample,beam}.py \
	tests/decode/{test_stream,test_generate_parity,scoring/test_score_parity,engine/test_scheduler}.py \
	tests/models/checkpoints/test_{load,save}.py tests/constraints/test_composition.py tests/protocols \
	tests/text/test_{stream,engine}.py tests/server/test_{knobs,refusals}.py tests/cli/test_commands.py tests/harness

test-quick: lint
	$(BIN)/pytest -n $(WORKERS) --dist loadfile $(QUICK)

test: lint docs
	$(BIN)/pytest -n $(WORKERS) --dist loadfile $(STRICT:%=--ignore=%)
	$(MAKE) test-strict test-wheel

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow -n $(WORKERS)
	$(MAKE) test-wheel ON_WHEEL="tests/{config,decode,models,strategies,transforms}"
	$(MAKE) test-tunix

# Tunix asks for an older safetensors than jaxgen does, so it is installed first, in an environment of its own.
test-tunix: .venv-tunix/.tunix
	.venv-tunix/bin/pytest tests/examples/tunix_checks.py

.venv-tunix/.tunix: pyproject.toml
	$(PYTHON) -m venv .venv-tunix
	.venv-tunix/bin/python -m pip install --quiet --no-compile google-tunix==0.1.7 hypothesis pytest
	.venv-tunix/bin/python -m pip install --quiet --no-compile --editable .
	touch $@

test-strict: $(VENV)/.test
	JAXGEN_TEST_SHAPES=1 JAXGEN_TEST_OPTIMIZED=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile $(STRICT)

test-wheel: $(VENV)/.test
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	bash tests/wheel_lane.sh dist $(WORKERS) $(ON_WHEEL)

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

# The accelerators' libraries are large and change JAX's default platform, so each has an environment of its own.
OFFLINE = PYTHONPATH=.:tests unshare --map-root-user --net
JAX_VERSION = $$(.venv-gpu/bin/python -c 'import jaxlib; print(jaxlib.__version__)')

check-gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/.gpu-compiler
	.venv-gpu/bin/python -m pip install --quiet --no-deps jax-cuda13-plugin==$(JAX_VERSION) jax-cuda13-pjrt==$(JAX_VERSION)
	$(OFFLINE) .venv-gpu/bin/python -m compilers.gpu $(ARGS)

check-tpu:
	$(MAKE) VENV=.venv-tpu .venv-tpu/.tpu
	$(OFFLINE) .venv-tpu/bin/python -m compilers.tpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
