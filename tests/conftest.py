import gc
import os

# Before jax is imported. Several CPU devices let tests shard; real accelerators are still used.
os.environ.setdefault('JAX_NUM_CPU_DEVICES', '8')
# Tracing makes so many objects that, by default, collecting them takes 6% of the time.
gc.set_threshold(100_000)
