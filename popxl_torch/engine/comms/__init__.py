"""Collectives between the processes of `torch.distributed`."""
