"""`python -m tests.shim PYTEST_ARGUMENTS` runs those tests on the CUDA kernels, with no GPU."""

import sys

from tests.shim.build import run_tests

sys.exit(run_tests(sys.argv[1:]))
