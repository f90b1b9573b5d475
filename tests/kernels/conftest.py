import pytest

import kernels
from kernels.benchmark.measure import PALLAS, runs_here
from tests.optimiser import optimiser


class Backend(dict):
    """Keyword arguments that run a back end: on its device if there is one, else interpreted."""

    def __init__(self, name):
        interpret = name in PALLAS and not runs_here(name, 256, 'float32')
        super().__init__(implementation=name, interpret=interpret)
        self.name = name

    def width(self, wanted):
        """The width to test with: Mosaic GPU takes only multiples of 128."""
        return -(-wanted // 128) * 128 if self.name == 'mosaic_gpu' else wanted

    def skip_unless_supported(self, dtype='float32', width=128):
        if (self.name, dtype) == ('mosaic_tpu', 'float16') or width != self.width(width):
            pytest.skip(f'{self.name} has no kernel for {dtype} at width {width}')

    def skip_if_slow_interpreter(self):
        if self.name == 'mosaic_gpu' and self['interpret']:
            pytest.skip("Mosaic GPU's interpreter takes milliseconds for each row")


@pytest.fixture(params=[name for name in kernels.IMPLEMENTATIONS if name != 'auto'])
def backend(request):
    backend = Backend(request.param)
    with optimiser(on=not backend['interpret']):
        yield backend
