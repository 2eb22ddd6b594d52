"""Drives CMake. The options are environment variables, which docs/kernels.md lists."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
LIBRARY = "libaatmatch"
# Machine code serves the later minor versions of its major one. Hopper's PTX serves every other newer GPU.
ARCHITECTURES = ["75-real", "80-real", "90", "100-real", "120-real"]


def find_nvcc() -> str | None:
    wanted = os.environ.get("AATMATCH_CUDA")
    if wanted == "0":
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=toolkit / "bin")
    if wanted == "1" and not nvcc:
        sys.exit("AATMATCH_CUDA=1, but there is no nvcc. Put it on PATH, or set CUDACXX.")
    return nvcc


def architectures(nvcc: str) -> str:
    """Blackwell needs nvcc 12.8."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return ";".join(target for target in ARCHITECTURES if f"sm_{target.removesuffix('-real')}" in known)


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith(LIBRARY):  # It calls nothing of Python's, so its name has no version tag.
            return str(Path(*fullname.split("."))) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        prebuilt = os.environ.get("AATMATCH_LIBRARY")
        nvcc = None if prebuilt else find_nvcc()
        source = prebuilt or nvcc
        print(f"aatmatch-fast: building {f'with {source}' if source else 'for the CPU only'}", flush=True)
        folder = Path(self.build_temp, "prebuilt" if prebuilt else "cuda" if nvcc else "cpu")
        options = {
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_DIR": Path(find_spec("torch").origin).parent,
            "CMAKE_COMPILE_WARNING_AS_ERROR": os.environ.get("AATMATCH_WERROR", "0"),
        }
        if prebuilt:
            options["PREBUILT"] = Path(prebuilt).resolve()
        if nvcc:
            options["CMAKE_CUDA_COMPILER"] = nvcc
            options["CMAKE_CUDA_ARCHITECTURES"] = os.environ.get("CUDAARCHS") or architectures(nvcc)
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        if subprocess.run(["cmake", "-GNinja", "-S", ROOT, "-B", folder, *definitions]).returncode:
            sys.exit("The kernels need GCC 11 or newer. Set AATMATCH_KERNELS=0 to install all but the training steps.")
        subprocess.run(["cmake", "--build", folder], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / target.name, target)


if __name__ == "__main__":
    native = os.environ.get("AATMATCH_KERNELS", "1" if sys.platform == "linux" else "0") != "0"
    names = ["aatmatch_fast._C", f"aatmatch_fast.ops.{LIBRARY}"] * native
    setup(ext_modules=[Extension(name, []) for name in names], cmdclass={"build_ext": CMakeBuild})
