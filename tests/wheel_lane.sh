#!/usr/bin/env bash
# Runs tests that need no PyTorch against the built wheel, outside the checkout, on a newer Python and JAX.
# Usage: wheel_lane.sh WHEEL_FOLDER WORKERS TESTS...
# Set NEW_PYTHON to choose the interpreter. With none from 3.12 on, the lane is skipped, or fails under
# REQUIRE_WHEEL_LANE=1.
set -euo pipefail
unset PYTHONPATH
root=$(cd "$(dirname "$0")/.." && pwd)
wheel=$(ls -t "$1"/jaxgen-*.whl | head -n 1)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python=
for candidate in ${NEW_PYTHON:-} python3 python3.{14,13,12} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
  if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
    python=$candidate
    break
  fi
done
if [ -z "$python" ]; then
  reason="they need Python 3.12 or later. Install one, or set NEW_PYTHON to its path."
  if [ "${REQUIRE_WHEEL_LANE:-0}" = 1 ]; then
    echo "The wheel's tests are required here, but $reason" >&2
    exit 1
  fi
  echo "SKIPPED the wheel's tests: $reason" >&2
  exit 0
fi

"$python" -m venv "$work/venv"
"$work/venv/bin/python" -m pip install --quiet --no-compile "$wheel" hypothesis pytest pytest-xdist scipy
cp -r "$root/tests" "$root/benchmarks" "$root/pyproject.toml" "$work"
cd "$work"
venv/bin/python -c 'import jax, jaxgen, sys; print(sys.version, "| jax", jax.__version__, "|", jaxgen.__file__)'
venv/bin/python -m pytest -n "$2" --dist loadfile --ignore-glob '*_parity.py' "${@:3}"
