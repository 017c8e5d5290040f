"""The two PopXL programs, training and generation, and the host objects that drive them."""
