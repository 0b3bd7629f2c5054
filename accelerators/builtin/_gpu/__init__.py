"""Finding GPUs from files, and what cuda and xpu share."""
