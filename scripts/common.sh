# Sourced by the other scripts. Every environment lives in .venvs/, which is safe to delete.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENVS=$ROOT/.venvs
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE # the tests start Python many times
export JAX_PLATFORMS=${JAX_PLATFORMS-cpu}

step() { printf '\n== [%4d s] %s\n' "$SECONDS" "$*"; }

uv() {
  if [ ! -x "$VENVS/uv/bin/uv" ]; then
    python3 -m venv "$VENVS/uv"
    "$VENVS/uv/bin/pip" install --quiet uv >&2
  fi
  "$VENVS/uv/bin/uv" --quiet "$@"
}

# from_conda NAME PACKAGE...: prints the folder of their programs.
from_conda() {
  local prefix=$VENVS/conda-$1
  shift
  [ -d "$prefix/bin" ] || micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "$@" >&2
  echo "$prefix/bin"
}

# find_python VERSION: prints an interpreter for 3.12, 3.14t and so on.
find_python() {
  local candidate package=python=$1
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
    "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
  done
  if ! command -v micromamba >/dev/null; then
    echo "Python $1 was not found. Install it, or install micromamba to have it fetched." >&2
    return 1
  fi
  [[ $1 == *t ]] && package=python-freethreading=${1%t}
  echo "$(from_conda "$1" "$package")/python"
}

# latest_python VERSION: prints the latest patch release, or without micromamba whichever is here.
latest_python() {
  if command -v micromamba >/dev/null; then
    echo "$(from_conda "$1" "python=$1")/python"
  else
    find_python "$1"
  fi
}

# make_env NAME PYTHON REQUIREMENT...: the checkout is built afresh, and must have its native core.
make_env() {
  local env=$VENVS/$1
  uv venv --clear --python "$2" "$env"
  shift 2
  SAPWOOD_REQUIRE_NATIVE=1 uv pip install --python "$env" --reinstall-package sapwood "$@"
}

# run_tests ENV BACKEND PYTEST_ARGUMENT...
# Both backends, and many tests, give XLA the same programs, so it keeps all that it compiles.
run_tests() {
  JAX_COMPILATION_CACHE_DIR=$VENVS/compiled JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
    SAPWOOD_BACKEND=$2 "$VENVS/$1/bin/python" -m pytest -q -n 2 --dist worksteal "${@:3}"
}
