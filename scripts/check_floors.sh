#!/usr/bin/env bash
# Installs the lowest version of each dependency that pyproject.toml allows, builds the working tree against them,
# and runs tests there. It downloads several GB, most of it for torch.
#
# Usage: scripts/check_floors.sh [pytest's arguments]      By default, the whole suite.
#
# The environment is kept in $FLOORS (by default build/floors), so a second run installs only what has changed.
# The build is for the CPU, unless AATMATCH_CUDA or AATMATCH_LIBRARY says otherwise. $EXTRAS names the extras to try.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
floors=$(realpath -m "${FLOORS:-$root/build/floors}")
"${PYTHON:-python$(<"$root/.python-version")}" -m venv "$floors/venv"
export PATH="$floors/venv/bin:$PATH" AATMATCH_CUDA="${AATMATCH_CUDA:-0}"
unset PYTHONPATH

# shellcheck disable=SC2086
python - "$root/pyproject.toml" ${EXTRAS-dali onnx tensorboard} >"$floors/requirements.txt" <<'PYTHON'
import sys, tomllib

with open(sys.argv[1], "rb") as file:
    declared = tomllib.load(file)
extras = declared["project"]["optional-dependencies"]
needed = [*declared["build-system"]["requires"], *declared["project"]["dependencies"]]
needed += [requirement for extra in sys.argv[2:] for requirement in extras[extra]]
if unbounded := [requirement for requirement in needed if ">=" not in requirement]:
    sys.exit(f"These declare no lowest version: {', '.join(unbounded)}")
print(*(requirement.replace(">=", "==") for requirement in needed), sep="\n")
print("hypothesis", "onnxruntime", "pandas", "psutil", "pytest", sep="\n")  # The tests' own, in any version that fits.
PYTHON
pip install --quiet --only-binary=:all: --requirement "$floors/requirements.txt"

rm -rf "$floors/tree"
mkdir "$floors/tree"
git -C "$root" ls-files -z --cached --others --exclude-standard |
  tar -C "$root" --null --ignore-failed-read -T - -c | tar -C "$floors/tree" -x
cd "$floors/tree"
pip install --quiet --no-deps --no-build-isolation --editable .
pip check
aatmatch train --help >/dev/null
pytest "$@"
echo "The lowest declared versions work."
