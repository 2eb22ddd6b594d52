compiler: str
stable_abi: str
nvcc: str  # Its version; empty in a CPU-only build.
cuda_architectures: str

def instruction_set() -> str: ...
