#!/usr/bin/env bash
# Installs the committed tree in three ways, outside the checkout, and trains with each:
#
#   wheel     a wheel built from the source distribution, with nvcc if there is one
#   git       pip install git+file://..., in pip's isolated build, with nvcc if there is one
#   no-nvcc   a build from the source distribution that cannot find nvcc
#
# Usage: [PHOTOS=/a/folder] scripts/check_install.sh [wheel] [git] [no-nvcc]
#
# The wheel also runs the two worked examples, the second one if PHOTOS is set.
#
# To save time, each install goes into a folder of its own and borrows its dependencies from $PYTHON's environment
# (by default .venv), and CUDA is compiled for one architecture unless CUDAARCHS says otherwise.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-$root/.venv/bin/python}" -c 'import sys; print(sys.executable)')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PATH="${python%/*}:$PATH" CUDAARCHS="${CUDAARCHS:-90}"
unset AATMATCH_CUDA PYTHONPATH
cd "$work"

git clone --quiet "$root" checkout
"$python" -m build --no-isolation --sdist --outdir . checkout >sdist.log
sdist=$(echo "$work"/*.tar.gz)

install() {
  "$python" -m pip install --quiet --no-deps --no-cache-dir --target "$work/$way" "$@"
}

# PATH, with each folder that holds nvcc replaced by links to everything else in it.
path_without_nvcc() {
  local folder links path="" IFS=:
  for folder in $PATH; do
    if [[ -e $folder/nvcc ]]; then
      links=$(mktemp -d -p "$work")
      ln -s "$folder"/* "$links"
      rm "$links/nvcc"
      folder=$links
    fi
    path+=${path:+:}$folder
  done
  echo "$path"
}

(($#)) || set -- wheel git no-nvcc
for way in "$@"; do
  echo "== $way"
  case $way in
    wheel)
      "$python" -m pip wheel --quiet --no-deps --no-cache-dir --no-build-isolation --wheel-dir wheels "$sdist"
      install wheels/*.whl
      ;;
    git) install "git+file://$work/checkout" ;;
    no-nvcc) PATH=$(path_without_nvcc) CUDA_HOME=/nonexistent CUDACXX="" install --no-build-isolation "$sdist" ;;
    *) echo "Unknown way to install: $way. Choose from wheel, git and no-nvcc." >&2 && exit 2 ;;
  esac
  (
    export PYTHONPATH="$work/$way"
    device=auto
    [[ $way != no-nvcc ]] || device=cpu
    "$python" -c 'import sys; from aatmatch_fast.ops import library
assert library.PATH.is_relative_to(sys.argv[1]), f"{library.PATH} is not the installed copy"
assert not (library.has_cuda() and sys.argv[2] == "no-nvcc"), "the build found nvcc"' "$(realpath "$way")" "$way"
    "$way/bin/aatmatch" doctor --device "$device"
    "$way/bin/aatmatch" train digits --steps 50 --device "$device" --out "run-$way"
    test -s "run-$way/model.safetensors"
    if [[ $way == wheel ]]; then
      "$python" checkout/examples/own_method.py
      [[ -z ${PHOTOS:-} ]] || "$python" checkout/examples/sort_photos.py "$PHOTOS" sorted
    fi
  )
done
echo "Every install trained."
