"""The modules of `_lightning` under a second name, by which their `upstream` knows to use `pytorch_lightning`."""

from accelerators.integrations import _lightning

__path__ = _lightning.__path__
