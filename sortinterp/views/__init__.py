"""Views: tables and activations in, figures and pages out.

Every view shows in a notebook with no network, gives a self-contained page from `.html()`, and writes it with
`.save(path)`. The public names are listed in `__init__.pyi`.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
