"""What a plugin implements: a device's override points, a launcher and a simulator preset."""
