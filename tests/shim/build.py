"""Compiles the CUDA sources for the host, and runs tests on the result."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch

SHIM = Path(__file__).parent
ROOT = SHIM.parent.parent
TORCH = Path(torch.__file__).parent
FOLDER = ROOT / "build" / "shim"
LIBRARY = FOLDER / "kernels.so"
FAULTS = FOLDER / "faults"
SOURCES = sorted(ROOT.glob("csrc/*/*.cu"))
ORDERS = ("ascending", "descending")

SANITIZE = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
# Fresh memory has all its bits set, so an output that no thread writes is NaN.
ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:quarantine_size_mb=16:"
    "alloc_dealloc_mismatch=0:malloc_fill_byte=255:max_malloc_fill_size=16777216"
)


def kernel_names():
    """The name of every `__global__` function."""
    pattern = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((?:[^()]|\([^()]*\))*\)\s+)?(\w+)")
    return {name for source in ROOT.glob("csrc/*/*.cu*") for name in pattern.findall(source.read_text())}


def build(target):
    """Bring `LIBRARY` or `FAULTS` up to date."""
    compile_ = [
        "g++",
        "-std=c++20",
        "-g1",
        "-fPIC",
        "-fvisibility=hidden",
        "-fdata-sections",
        "-ffp-contract=off",
    ]
    compile_ += ["-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{SHIM}", f"-I{ROOT}/csrc"]
    compile_ += [f"-isystem{TORCH}/include"]
    link = ["g++", *SANITIZE, f"-Wl,-T,{SHIM}/shared.ld", "-Wl,--wrap=__assert_fail"]
    checked = shlex.join(["-O1", *SANITIZE])
    kernels = {f"{source.parent.name}_{source.stem}.o": (source, checked) for source in SOURCES}
    objects = kernels | {
        "scheduler.o": (SHIM / "scheduler.cpp", "-O2 -D__SANITIZE_ADDRESS__"),
        "faults.o": (SHIM / "faults.cpp", checked),
    }
    lines = [
        f"rule compile\n  command = {shlex.join(compile_)} $flags -MD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        f"rule link\n  command = {shlex.join(link)} $in $flags -o $out",
        *(
            f"build {name}: compile {os.path.relpath(source, FOLDER)}\n  flags = {flags}"
            for name, (source, flags) in objects.items()
        ),
        f"build {LIBRARY.name}: link scheduler.o {' '.join(kernels)}",
        f"  flags = -shared -L{shlex.quote(str(TORCH / 'lib'))} -ltorch_cpu",
        f"build {FAULTS.name}: link scheduler.o faults.o\n",
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "build.ninja").write_text("\n".join(lines))
    subprocess.run(["ninja", "--quiet", "-C", FOLDER, target.name], check=True)


def run_tests(arguments, **variables):
    """Run pytest in a process whose ops run the CUDA kernels, and return its exit status."""
    build(LIBRARY)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": ASAN_OPTIONS, "CUDA_VISIBLE_DEVICES": ""}
    # Capturing at the level of `sys` lets a sanitizer's last words through.
    command = [sys.executable, "-m", "pytest", "-p", "tests.shim.plugin", "--capture=sys", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=False).returncode
