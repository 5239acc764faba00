"""Object files for other programs to link: their targets, their check of the CPU, and their stack use."""
