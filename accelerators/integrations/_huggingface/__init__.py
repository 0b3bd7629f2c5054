"""What the Accelerate and transformers adapters share."""
