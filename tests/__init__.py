import gc
import os

# Before torch is imported. Test processes share the cores, so none should spin or keep a pool.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Inductor would start a Python that imports torch, in every process, to try its own compiler flags.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# Tracing makes objects so fast that the default threshold costs a tenth of a test's time.
gc.set_threshold(20_000)
