"""Stand-ins for `habana_frameworks`. `_native`, `_op_lists`, `_group` and `_overwrites` are the parts behind them."""
