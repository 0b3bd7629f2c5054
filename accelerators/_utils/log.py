"""The library's logger. It has no handler, so Python shows its warnings unless the program says otherwise."""

import logging

logger = logging.getLogger("accelerators")
