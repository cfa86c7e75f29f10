"""Operating-system access: CPUs, GPUs, ports, the allocator, signals and launchers' variables."""
