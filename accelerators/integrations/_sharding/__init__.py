"""What every adapter needs around `Device.shard`."""
