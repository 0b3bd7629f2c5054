"""The process groups that carry collectives, and explaining their failures."""
