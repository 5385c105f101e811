#!/usr/bin/env bash
# Prepares a checkout for `make run` or `make test`: system packages, then .venv.
# Usage: tools/setup.sh run|build|test, where build is enough to compile the tests, but not to run
# them. Set PYTHON to choose the interpreter of a new .venv, and UV to a uv to use in pip's place.
set -euo pipefail
cd "$(dirname "$0")/.."
goal=${1:?usage: tools/setup.sh run|build|test}

install_packages() {
  (($# > 0)) || return 0
  if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "Missing: $*. On Debian or Ubuntu: sudo apt-get install $*" >&2
    exit 1
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

has_header() {
  "${CXX:-c++}" -x c++ -E - <<<"#if !__has_include(<$1>)
#error
#endif" &>/dev/null
}

missing_packages() {
  command -v "${CXX:-c++}" >/dev/null || echo g++
  has_header nlohmann/json.hpp || echo nlohmann-json3-dev
  [[ $goal != run ]] || return 0
  command -v git >/dev/null || echo git
  command -v clang-format-14 >/dev/null || command -v clang-format >/dev/null || echo clang-format
  command -v clang-tidy-14 >/dev/null || command -v clang-tidy >/dev/null || echo clang-tidy
  # With these headers, tidy.py builds a plugin that makes it much quicker.
  if ((EUID == 0)) && [[ -x /usr/lib/llvm-14/bin/clang-tidy ]]; then
    [[ -d /usr/lib/llvm-14/include/clang/AST ]] || echo libclang-14-dev
    [[ -d /usr/lib/llvm-14/include/llvm/ADT ]] || echo llvm-14-dev
  fi
  has_header gtest/gtest.h || echo libgtest-dev
  has_header gmock/gmock.h || echo libgmock-dev
  has_header boost/context/fiber.hpp || echo libboost-context-dev
}

# New enough, able to make an environment, and with the headers that an extension needs.
is_usable_python() {
  "$1" - &>/dev/null <<'PYTHON'
import ensurepip, os, sys, sysconfig
has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
sys.exit(not (sys.version_info >= (3, 10) and has_headers))
PYTHON
}

find_python() {
  local version candidate
  for version in 3.12 3 3.13 3.11 3.10; do
    for candidate in "python$version" "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/"$version".*/bin/python; do
      if is_usable_python "$candidate"; then
        echo "$candidate"
        return
      fi
    done
  done
  return 1
}

create_venv() {
  local python=${PYTHON:-}
  if [[ -z $python ]] && ! python=$(find_python); then
    install_packages python3 python3-dev python3-venv
    python=$(find_python) || python=python3
  fi
  if ! is_usable_python "$python"; then
    echo "$python will not do: set PYTHON to Python 3.10 or later, with venv and Python.h" >&2
    exit 1
  fi
  "$python" -m venv .venv
}

# Installs the package without compiling it: the Makefile builds the extension among the sources.
install_treadle() {
  local extras=$1 stamp=.venv/treadle-$1.toml
  cmp -s pyproject.toml "$stamp" && return
  # Few of PyTorch's modules are ever imported, and Python compiles those as it meets them.
  local install=(.venv/bin/python -m pip install --disable-pip-version-check --no-compile)
  [[ -z ${UV:-} ]] || install=("$UV" pip install --python .venv/bin/python)
  "${install[@]}" --quiet --editable ".[$extras]" --config-settings wheel.cmake=false \
    --config-settings editable.mode=inplace
  cp pyproject.toml "$stamp"
}

mapfile -t missing < <(missing_packages)
install_packages "${missing[@]}"
[[ -x .venv/bin/pip ]] || create_venv

# PyTorch is a download of gigabytes, which the example needs only to reach a GPU.
if [[ $goal == test ]] || { [[ $goal == run ]] && nvidia-smi -L &>/dev/null; }; then
  echo "Setting up .venv with PyTorch"
  install_treadle dev
else
  echo "Setting up .venv"
  install_treadle build
fi
