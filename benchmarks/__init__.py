"""Benchmarks of training results and of speed. Run the commands from the checkout."""
