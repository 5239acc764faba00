"""Plans, the scheduler that shares their work among threads, and the entry points that run them."""
