"""In what shape does a network hold a concept, and does it use it?"""

import lazy_loader

# Names load on first use, so that importing the package, and --help, stay instant. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
