"""What the rest stands on: the console, the disk, the device, the ranks, and the private parts of libraries."""
