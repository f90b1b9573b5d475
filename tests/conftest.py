import os

# Before jax is imported. Several CPU devices let tests shard; real accelerators are still used.
os.environ.setdefault('JAX_NUM_CPU_DEVICES', '8')
