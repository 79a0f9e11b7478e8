"""How stable are a model's predictions, and how good is a bagged ensemble at every size?

The public names are listed in ``__init__.pyi``, and imported when first used, so importing the
package loads no heavy library.
"""

import lazy_loader

__version__ = "0.3.0.dev0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
