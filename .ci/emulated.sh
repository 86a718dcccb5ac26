# Sourced after common.sh by what runs the aarch64 wheel under qemu.

# emulated_root CPU PART FEATURES: a folder whose files qemu shows in place of the host's.
emulated_root() {
  local root=$work/root-$1 cpu
  rm -rf "$root" && mkdir -p "$root/proc"
  [[ $(uname -m) == aarch64 ]] || ln -s "$sysroot"/{etc,lib,usr} "$root"
  # The runtimes choose their kernels by this file, and older qemu shows the host's.
  for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    printf '%s\t: %s\n' processor $cpu Features "$3" "CPU implementer" 0x41 \
      "CPU architecture" 8 "CPU variant" 0x0 "CPU part" "$2" "CPU revision" 1
    echo
  done >"$root/proc/cpuinfo"
}

# install_emulated_runtimes: sets $runtimes to a cached folder with the runtimes' own wheels. What
# they depend on, NumPy apart, serves their tools or their telemetry.
install_emulated_runtimes() {
  local list
  list=$(extras openvino ncnn litert | grep -E '^(openvino|ncnn|ai-edge-litert)\b')
  runtimes=$cache/runtimes-arm64-$({ echo "$list" && "$python" -V; } | sha256sum | cut -c-12)
  mapfile -t list <<<"$list"
  once "$runtimes" pip install --no-deps --target "$runtimes" "${platforms[@]}" "${list[@]}"
}

# build_emulated PACKAGES...: builds the wheel in $work, and $work/python, which sees the wheel, the
# runtimes and the packages. It emulates a Cortex-A53, or with QEMU_CPU=cortex-a76 that one.
build_emulated() {
  work=$PWD/build/arm
  version=$(python_version)
  need qemu-aarch64 qemu-user

  if [[ $(uname -m) == aarch64 ]]; then
    interpreter=$(realpath "$python")
    prefix=$("$python" -c 'import sys; print(sys.base_prefix)')
    build_wheel "$work" -Ccmake.define.LODSERVE_WERROR=ON
  else
    need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
    install_arm_sysroot
    interpreter=$sysroot/usr/bin/python$version
    prefix=$sysroot/usr
    # Without Python_INCLUDE_DIR the build would succeed, against the host's pyconfig.h.
    _PYTHON_HOST_PLATFORM=linux-aarch64 \
      SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-aarch64-linux-gnu.so \
      build_wheel "$work" -Ccmake.define.LODSERVE_WERROR=ON \
      -Ccmake.define.CMAKE_SYSTEM_NAME=Linux -Ccmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 \
      -Ccmake.define.CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
      -Ccmake.define.CMAKE_CXX_FLAGS="-idirafter $prefix/include" \
      -Ccmake.define.Python_INCLUDE_DIR="$prefix/include/python$version"
  fi

  local armv8="fp asimd aes pmull sha1 sha2 crc32 cpuid"
  emulated_root cortex-a53 0xd03 "$armv8"
  emulated_root cortex-a76 0xd0b "$armv8 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"

  # pip takes each tag literally. Debian 12 has glibc 2.36.
  platforms=(--only-binary=:all: --platform={linux,manylinux2014,manylinux_2_{17..36}}_aarch64)
  install_dependencies "${platforms[@]}" "$@"
  install_emulated_runtimes
  rm -rf "$work/site"
  pip install --no-deps --target "$work/site" "${platforms[@]}" "$work"/dist/*_aarch64.whl

  # With -0 this script becomes sys.executable, so that subprocesses are emulated too.
  cat >"$work/python" <<END
#!/bin/sh
unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE
export PYTHONHOME="$prefix" QEMU_CPU="\${QEMU_CPU:-cortex-a53}"
export PYTHONPATH="$work/site:$dependencies:$runtimes\${PYTHONPATH:+:\$PYTHONPATH}"
exec qemu-aarch64 -L "$work/root-\$QEMU_CPU" -0 "\$0" "$interpreter" -s "\$@"
END
  chmod +x "$work/python"
}
