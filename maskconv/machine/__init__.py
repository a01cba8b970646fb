"""What a run computes on: the device, the processes, the allocator and the signals."""
