"""What the machine offers: cores, cgroups, sensors and the allocator."""
