"""Threads, memory and the operating system."""
