"""The private parts of `XLADevice`. Only `settings` is free of torch."""
