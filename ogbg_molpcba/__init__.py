"""Graph networks on molecules, in JAX with fused kernels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ogbg_molpcba.config import default_config
    from ogbg_molpcba.errors import UserError
    from ogbg_molpcba.predictor import Ensemble, Predictor, load

__all__ = ['Ensemble', 'Predictor', 'UserError', 'default_config', 'load']


def __getattr__(name: str) -> Any:
    # Lazy, so that the processes that featurise SMILES need not import JAX.
    import importlib

    if name not in __all__:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    module = {'default_config': 'config', 'UserError': 'errors'}.get(name, 'predictor')
    return getattr(importlib.import_module(f'{__name__}.{module}'), name)
