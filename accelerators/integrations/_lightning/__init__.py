"""What the adapters for Lightning's Trainer and for Fabric share."""
