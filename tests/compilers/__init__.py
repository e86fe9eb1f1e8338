"""Compiles for accelerators with their real compilers, on a machine that has none.

When it starts, the TPU library asks a cloud's metadata service what it runs on. Two safeguards prevent that, and they
are here because they must come before JAX is imported: the variables answer in its place, and there is no network.
"""

import os
import pathlib
import sys

if pathlib.Path("/proc/net/route").read_text().count("\n") > 1:
    sys.exit("This process can reach a network. Run it under `unshare -n`, as the Makefile does.")
os.environ.update(
    JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
)
