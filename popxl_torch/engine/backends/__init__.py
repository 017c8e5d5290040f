"""Faster kernels than the ops' plain PyTorch forms, by kind of device."""
