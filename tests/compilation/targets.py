"""Compiles for devices that are not there, and counts what the compiler made."""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@functools.cache
def devices(target):
    """One H100, or the four chips of a TPU host."""
    if target == 'h100':
        return topologies.get_topology_desc(
            'h100', 'cuda', target_config=H100, topology='1x1x1'
        ).devices
    return topologies.get_topology_desc(f'{target}:2x2', 'tpu').devices


def specs(tree, sharding):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compile_text(jitted, mesh, *arguments):
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.lower(*arguments).compile().as_text()


def compile_for(target, function, *arguments):
    mesh = jax.sharding.Mesh(np.array(devices(target)[:1]), ('x',))
    placed = specs(arguments, jax.NamedSharding(mesh, jax.P()))
    return compile_text(jax.jit(function), mesh, *placed)


def kernel_names(hlo):
    """The names of the Pallas kernels that the program launches."""
    is_kernel = re.compile(r'custom_call_target="[^"]*(tpu_custom_call|triton|mosaic_gpu)')
    calls = (line for line in hlo.splitlines() if is_kernel.search(line))
    names = (re.search(r'[a-z][a-z_]*_(forward|backward)', line)[0] for line in calls)
    return {re.sub('^(transpose_|jvp_)*', '', name) for name in names}


class Launch(NamedTuple):
    name: str
    bytes: int


_INSTRUCTION = re.compile(r'\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)')
# These move nothing, or (on a TPU) prefetch what a counted launch then reads.
_FREE = re.compile(r'parameter|constant|tuple|get-tuple-element|bitcast|.*-(start|done)')


def launches(hlo):
    """Each launch of the optimised program, with the bytes of its operands and results."""
    entry = hlo[hlo.index('\nENTRY') :].split('\n}')[0]
    sizes, found = {}, []
    for match in filter(None, map(_INSTRUCTION.match, entry.splitlines())):
        name, shapes, opcode, operands = match.groups()
        assert opcode not in ('while', 'conditional', 'call'), f'cannot count inside {name}'
        sizes[name] = _bytes(shapes)
        is_scalar_arithmetic = opcode != 'fusion' and re.match(r'\w+\[1?\]', shapes)
        if not (_FREE.fullmatch(opcode) or is_scalar_arithmetic) and not re.search(
            'Bitcast"|AllocateBuffer"', match.string
        ):
            read = sum(sizes[operand] for operand in set(re.findall(r'%([^\s,]+)', operands)))
            found.append(Launch(name, sizes[name] + read))
    return found


def total_bytes(found):
    return sum(launch.bytes for launch in found)


def _bytes(shapes):
    # s8 is left out: it is only ever a library's scratch space.
    arrays = re.findall(r'\b(pred|(?!s8)(?:bf|f|s|u)(\d+))\[([\d,]*)\]', shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dimensions.split(','))))
        for _, bits, dimensions in arrays
    )
