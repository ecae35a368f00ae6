import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pools

print(pools.counts("sklearn", "torch"))
