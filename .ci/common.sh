# Sourced by the checks in this folder. Run them through make, which prepares what they need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=$(realpath "${VENV:-.venv}")/bin/python
# Downloads that every checkout can share.
cache=$(realpath -m "${LODSERVE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lodserve}")
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_QUIET=1
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi

pip() { "$python" -m pip "$@"; }

# need PROGRAM PACKAGE
need() {
  command -v "$1" >/dev/null || { echo "$1 is missing: install $2" >&2 && exit 1; }
}

# once FOLDER COMMAND...: runs the command to fill the folder, unless an earlier run has.
once() (
  mkdir -p "$(dirname "$1")"
  exec 9>"$1.lock" && flock 9
  if [[ ! -e $1/.ready ]]; then
    rm -rf "$1"
    "${@:2}"
    # In a caller's condition, a failure does not stop the script by itself.
    (($? == 0)) && touch "$1/.ready"
  fi
)

# conda_program PROGRAM [PACKAGE]: puts a program from conda-forge on PATH, unless it is there. Few
# are built for Arm, so there it may say so and return 1: `if conda_program buf; then buf ...; fi`.
conda_program() {
  local package=${2:-$1}
  local prefix=$cache/conda-$package
  command -v "$1" >/dev/null && return
  if [[ ! -e $prefix/.ready ]]; then
    need micromamba "it (https://mamba.readthedocs.io), or $1 itself"
    once "$prefix" micromamba create --yes --quiet --prefix "$prefix" \
      --override-channels -c conda-forge "$package" || true
  fi
  if [[ -x $prefix/bin/$1 ]]; then
    PATH=$PATH:$prefix/bin
  elif [[ $(uname -m) == aarch64 ]]; then
    echo "SKIPPED: the checks that need $1, which conda-forge did not supply for Arm" >&2
    return 1
  else
    echo "conda-forge's $package did not supply $1" >&2 && exit 1
  fi
}

# extras NAME...: prints the requirements of these extras, one a line.
extras() {
  "$python" -c 'import sys, tomllib
extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]
print(*(line for name in sys.argv[1:] for line in extras[name]), sep="\n")' "$@"
}

# install_dependencies PIP_FLAGS...: sets $dependencies to a cached folder of lodserve's own.
install_dependencies() {
  local list key
  list=$("$python" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")')
  key=$({ echo "$list" "$@" && "$python" -V; } | sha256sum | cut -c-12)
  dependencies=$cache/dependencies-$key
  mapfile -t list <<<"$list"
  once "$dependencies" pip install --no-warn-conflicts --target "$dependencies" "${list[@]}" "$@"
}

python_version() { "$python" -c 'import sysconfig; print(sysconfig.get_python_version())'; }

# bootstrap TARGET MMDEBSTRAP_FLAGS...: the Debian release that has our version of Python.
bootstrap() {
  need mmdebstrap mmdebstrap
  local -A releases=([3.11]=bookworm [3.13]=trixie)
  local version
  version=$(python_version)
  mmdebstrap --quiet "${@:2}" \
    "${releases[$version]:?Debian has no Python $version: use one of ${!releases[*]}}" "$1"
}

# install_arm_sysroot: sets $sysroot to a cached folder with Python and its headers for arm64.
install_arm_sysroot() {
  local name
  name=python$(python_version)
  sysroot=$cache/sysroot-arm64-$(python_version)
  make_sysroot() {
    bootstrap "$sysroot" --variant=extract --arch=arm64 --include="$name,lib$name-dev,libstdc++6"
    # Compiling the standard library under emulation would slow the first run.
    "$python" -m compileall -q "$sysroot/usr/lib/$name"
  }
  once "$sysroot" make_sysroot
}

# make_environment FOLDER PACKAGES: an empty virtual environment that also sees a folder of packages.
make_environment() {
  "$python" -m venv --clear --without-pip "$1"
  echo "$2" >"$(echo "$1"/lib/python*/site-packages)/shared.pth"
}

# make_lodserve_environment FOLDER PACKAGES: the same, with lodserve, whose needs they must meet.
make_lodserve_environment() {
  make_environment "$@"
  # It borrows the editable install, with its compiled module, rather than compile again.
  local installed
  installed=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  ln -s "$installed"/*lodserve* "$1"/lib/python*/site-packages
  pip --python "$1/bin/python" check
}

# build_wheel FOLDER PIP_FLAGS...: an incremental build that leaves one wheel in FOLDER/dist.
build_wheel() {
  rm -rf "$1/dist"
  # Two levels deep, like the image's build folder, so that the two share ccache's results.
  pip wheel --no-deps --no-build-isolation -Cbuild-dir="$1-cmake" --wheel-dir "$1/dist" "${@:2}" .
}

# enter_sanitized FOLDER: sets $python to an environment there whose kernels are built with
# AddressSanitizer, UBSan and coverage, and $preload to the LD_PRELOAD that it needs.
enter_sanitized() {
  mkdir -p build
  (
    # The tests and the fuzzers share the build.
    flock 9
    # Instrumented code draws false warnings from GCC, and is slow to compile at -O3.
    unset SKBUILD_CMAKE_DEFINE
    build_wheel "$PWD/build/sanitize" -Ccmake.define.LODSERVE_SANITIZE=address,undefined \
      -Ccmake.define.LODSERVE_COVERAGE=ON -Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 \
      -Cinstall.strip=false
    make_environment "$1" "$("$python" -c 'import site; print(site.getsitepackages()[0])')"
    pip --python "$1/bin/python" install --no-deps --ignore-installed build/sanitize/dist/*.whl
  ) 9>build/sanitize.lock
  python=$1/bin/python
  # Python is not instrumented, so the runtime is preloaded, with libstdc++ for its hook on throw.
  runtime() { "${CXX:-c++}" -print-file-name="$1"; }
  preload="$(runtime libasan.so) $(runtime libstdc++.so)"
  # Python's own allocator would hide an overrun of a small object, and it frees little at exit.
  export PYTHONMALLOC=malloc UBSAN_OPTIONS=print_stacktrace=1
  export ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0
}
