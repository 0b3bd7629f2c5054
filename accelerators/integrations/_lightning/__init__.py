"""The adapters for Lightning's Trainer and for Fabric.

`_pytorch_lightning` loads these files a second time, for that package's own copies of Lightning's classes. So they
reach Lightning only through `upstream`, and import each other by relative name.
"""


class OurStrategy:
    """The one base that the strategies for both packages share, by which each knows the other's."""
