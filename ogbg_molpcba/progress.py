"""Progress bars, which show only on a terminal."""

import sys
from typing import Any

import tqdm


def progress_bar(description: str, *, show: bool = True, **options: Any) -> tqdm.tqdm:
    hidden = not (show and sys.stderr.isatty())
    return tqdm.tqdm(desc=description, disable=hidden, dynamic_ncols=True, **options)
