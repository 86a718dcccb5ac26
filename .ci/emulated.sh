# Sourced after common.sh by what runs the aarch64 wheel under qemu.

# build_emulated PACKAGES...: builds the wheel in $work, and $work/python, which emulates a
# Cortex-A53 and sees the wheel and the packages.
build_emulated() {
  work=$PWD/build/arm
  version=$(python_version)
  need qemu-aarch64 qemu-user

  if [[ $(uname -m) == aarch64 ]]; then
    root=/
    interpreter=$(realpath "$python")
    prefix=$("$python" -c 'import sys; print(sys.base_prefix)')
    build_wheel "$work" -Ccmake.define.LODSERVE_WERROR=ON
  else
    need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
    install_arm_sysroot
    interpreter=$sysroot/usr/bin/python$version
    prefix=$sysroot/usr
    # Older qemu shows the host's /proc/cpuinfo, on which ONNX Runtime crashes. Files here come first.
    root=$work/root
    rm -rf "$root" && mkdir -p "$root/proc"
    ln -s "$sysroot"/{etc,lib,usr} "$root"
    for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
      printf '%s\t: %s\n' processor $cpu Features "fp asimd" "CPU implementer" 0x41 \
        "CPU architecture" 8 "CPU variant" 0x0 "CPU part" 0xd03 "CPU revision" 4
      echo
    done >"$root/proc/cpuinfo"
    # Without Python_INCLUDE_DIR the build would succeed, against the host's pyconfig.h.
    _PYTHON_HOST_PLATFORM=linux-aarch64 \
      SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-aarch64-linux-gnu.so \
      build_wheel "$work" -Ccmake.define.LODSERVE_WERROR=ON \
      -Ccmake.define.CMAKE_SYSTEM_NAME=Linux -Ccmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 \
      -Ccmake.define.CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
      -Ccmake.define.CMAKE_CXX_FLAGS="-idirafter $prefix/include" \
      -Ccmake.define.Python_INCLUDE_DIR="$prefix/include/python$version"
  fi

  platforms=(--only-binary=:all: --platform={linux,manylinux2014,manylinux_2_28}_aarch64)
  install_dependencies "${platforms[@]}" "$@"
  rm -rf "$work/site"
  pip install --no-deps --target "$work/site" "${platforms[@]}" "$work"/dist/*_aarch64.whl

  # With -0 this script becomes sys.executable, so that subprocesses are emulated too.
  cat >"$work/python" <<END
#!/bin/sh
unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE
export PYTHONHOME="$prefix" PYTHONPATH="$work/site:$dependencies\${PYTHONPATH:+:\$PYTHONPATH}"
exec qemu-aarch64 -L "$root" -cpu "\${QEMU_CPU:-cortex-a53}" -0 "\$0" "$interpreter" -s "\$@"
END
  chmod +x "$work/python"
}
