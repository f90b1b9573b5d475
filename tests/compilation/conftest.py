import os

# Before jax is imported: libtpu would otherwise ask a cloud metadata server what it runs on.
os.environ.update(
    TPU_SKIP_MDS_QUERY='1',
    TPU_ACCELERATOR_TYPE='v5litepod-4',
    TPU_WORKER_HOSTNAMES='localhost',
    JAX_PLATFORMS='cpu',
)
