import os
import subprocess
import sys

from sandbox.locations import ROOT

PRINT_KEYS = """
import runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
from attention_pack.kernels import forward; from attention_pack.kernels.launcher import cross_compile
cross_compile.settle_cache_keys()
modules = [module for name, module in sys.modules.items() if name.startswith("attention_pack.kernels.")]
kernels = [each for module in modules for each in vars(module).values() if hasattr(each, "tensor_count")]
print(len(kernels), sum(kernel.hash is not None for kernel in kernels))
"""


def test_no_kernel_is_left_to_be_hashed_in_the_order_of_its_use():
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, "-c", PRINT_KEYS, ROOT / "__main__.py"], env=environment)
    kernels, hashed = map(int, printed.split())
    assert kernels == hashed > 3
