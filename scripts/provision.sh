# Sourced by ./dev, which sets `root` and `cache`. Finds or installs what builds and tests need.
# Nothing here writes to standard output, which `./dev env` keeps for its exports.

# The names of the variables that a build depends on.
provided=()

fail() {
  echo "dev: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

provide() {
  export "$1=$2"
  [[ " ${provided[*]} " == *" $1 "* ]] || provided+=("$1")
}

install_packages() {
  have apt-get || fail "install these, or their equivalents, and try again: $*"
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  echo "dev: installing $*" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2 ||
    fail "could not install $*"
}

provision_rust() {
  have c++ || install_packages build-essential
  have curl || install_packages curl ca-certificates
  have cargo && return
  local bin=${CARGO_HOME:-$HOME/.cargo}/bin
  if [[ ! -x $bin/cargo ]]; then
    echo "dev: installing Rust" >&2
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2 ||
      fail "could not install Rust; get 1.95 or later from https://rustup.rs"
  fi
  provide PATH "$bin:$PATH"
}

# CubeCL downloads an LLVM bundle while it builds. Where it cannot, the system's LLVM 22 stands in.
provision_llvm() {
  local version
  version=$(sed -n '/^name = "tracel-llvm-bundler"$/{n;s/^version = "\(.*\)"$/\1/p;}' "$root/Cargo.lock")
  local bundle=tracel/tracel-llvm-$version marker=.tracel-llvm-installed
  local stand_in=$cache/llvm/$bundle
  if [[ ! -e $stand_in/$marker ]]; then
    [[ $(uname) == Linux && ! -e ${XDG_DATA_HOME:-$HOME/.local/share}/$bundle/$marker ]] || return 0
    local release=https://github.com/tracel-ai/tracel-llvm/releases/download/v$version
    ! curl -fsL --max-time 20 -o /dev/null "$release/linux-x64.checksums.json" || return 0
  fi

  have llvm-config-22 || install_packages llvm-22-dev libpolly-22-dev libzstd-dev zlib1g-dev libxml2-dev
  # Only once: a newer marker makes cargo rebuild everything above CubeCL.
  if [[ ! -e $stand_in/$marker ]]; then
    mkdir -p "$stand_in/bin"
    # Debian gives z3 as a path, out of which the bundler would make -llibz3.
    printf '%s\n' '#!/bin/sh' 'llvm-config-22 "$@" | sed "s,/[^ ]*/libz3[.]so,-lz3,"' >"$stand_in/bin/llvm-config"
    chmod +x "$stand_in/bin/llvm-config"
    touch "$stand_in/$marker"
  fi
  provide XDG_DATA_HOME "$cache/llvm"
}

# install_wheels FOLDER PACKAGE...
install_wheels() {
  python3 -m pip --version >/dev/null 2>&1 || install_packages python3-pip
  echo "dev: installing NVIDIA's packages into $1" >&2
  python3 -m pip install --quiet --no-deps --upgrade --target "$@" >&2 || fail "could not install NVIDIA's packages"
}

# Two small toolkits, from NVIDIA's own Python packages. This crate needs NVRTC, and its tests ptxas. Burn's kernels
# need libdevice, or the headers if the application gives them to NVRTC too.
cuda_13=$cache/cuda/nvidia/cu13
cuda_12=$cache/cuda-12/toolkit

provision_cuda_13() {
  [[ ! -e $cuda_13/installed ]] || return 0
  install_wheels "$cache/cuda" nvidia-{nvvm,cuda-{nvrtc,nvcc,runtime,cccl,crt}}'==13.0.*'
  ln -sf libnvrtc.so.13 "$cuda_13/lib/libnvrtc.so"
  touch "$cuda_13/installed"
}

provision_cuda_12() {
  [[ ! -e $cuda_12/installed ]] || return 0
  install_wheels "$cache/cuda-12" nvidia-cuda-{nvrtc,nvcc,runtime,cccl}'-cu12==12.8.*'
  # Each of these packages has a tree of its own.
  mkdir -p "$cuda_12"
  cp -alf "$cache"/cuda-12/nvidia/cuda_*/. "$cuda_12"
  ln -sf libnvrtc.so.12 "$cuda_12/lib/libnvrtc.so"
  touch "$cuda_12/installed"
}

# provision_cublas TOOLKIT VERSION
provision_cublas() {
  ! compgen -G "$1/lib*/libcublasLt.so*" >/dev/null || return 0
  local folder=$cache/cublas-${2:0:2} package='nvidia-cublas==13.0.*'
  (($2 >= 13000)) || package='nvidia-cublas-cu12==12.8.*'
  [[ -e $folder/installed ]] || { install_wheels "$folder" "$package" && touch "$folder/installed"; }
  provide LD_LIBRARY_PATH "$(compgen -G "$folder/nvidia/*/lib")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
}

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU'; }

# Kernels are compiled at run time, so a GPU needs a toolkit that its driver can serve.
provision_cuda() {
  local toolkit=${CUDA_PATH:-/usr/local/cuda} version=13000
  if [[ -e $toolkit/include/cuda.h ]]; then
    version=$(awk '$2 == "CUDA_VERSION" { print $3 }' "$toolkit/include/cuda.h")
  elif has_gpu; then
    case $(nvidia-smi) in
    *"CUDA Version: 1"[01].*) fail "the driver predates CUDA 12; update it" ;;
    *"CUDA Version: 12."*) provision_cuda_12; toolkit=$cuda_12 version=12080 ;;
    *) provision_cuda_13; toolkit=$cuda_13 ;;
    esac
    provide CUDA_PATH "$toolkit"
    provide LD_LIBRARY_PATH "$toolkit/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  fi
  ! has_gpu || provision_cublas "$toolkit" "$version"
  # Left alone, cudarc binds to the newest CUDA that it knows of.
  provide CUDARC_CUDA_VERSION "${CUDARC_CUDA_VERSION:-$version}"
}

# See bf16-rounding.c.
provision_bf16() {
  [[ $(uname -sm) == "Linux x86_64" ]] || return 0
  ! grep -qa __truncsfbf2 "$(cc -print-file-name=libgcc_s.so.1)" || return 0
  local library=$cache/libbf16-rounding.so source=$root/scripts/bf16-rounding.c
  if [[ ! $library -nt $source ]]; then
    mkdir -p "$cache"
    # Running programs may have the old one mapped.
    cc -O2 -shared -fPIC "$source" -o "$library.$$" && mv "$library.$$" "$library"
  fi
  [[ ${LD_PRELOAD:-} == *"$library"* ]] || provide LD_PRELOAD "$library${LD_PRELOAD:+:$LD_PRELOAD}"
}

provision_build() {
  provision_rust
  provision_llvm
  provision_bf16
  provision_cuda
}

# Lets the suite compile and assemble the tensor-core kernels on any machine.
provision_null_driver() {
  [[ $(uname) == Linux ]] || return 0
  provision_cuda_13
  provision_cuda_12
  local folder=$cache/null-driver source=$root/scripts/null-driver.c
  if ! cmp -s "$source" "$folder/built-from.c"; then
    mkdir -p "$folder"
    cargo fetch --quiet --manifest-path "$root/Cargo.toml" >&2
    grep -rohE 'fn cu[A-Z]\w+' "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/cudarc-*/src/driver/sys | sort -u |
      sed 's/^fn \(.*\)/__attribute__((weak)) int \1(void) { return 0; }/' >"$folder/stubs.c"
    cc -shared -fPIC "$source" "$folder/stubs.c" -o "$folder/libcuda.so.1"
    ln -sf libcuda.so.1 "$folder/libcuda.so"
    cp "$source" "$folder/built-from.c"
  fi
  export NULL_CUDA_DRIVER=$folder NULL_CUDA_TOOLKIT=$cuda_13 NULL_CUDA_TOOLKIT_12=$cuda_12
}

# Mesa's software Vulkan, and no other adapter.
provision_vulkan() {
  local drivers=/usr/share/vulkan/icd.d
  compgen -G "$drivers/lvp_icd*.json" >/dev/null || install_packages mesa-vulkan-drivers libvulkan1
  VK_ICD_FILENAMES=$(compgen -G "$drivers/lvp_icd*.json" | paste -sd:)
  export VK_ICD_FILENAMES
}
