"""What this process has started: the device, and the job's group."""
