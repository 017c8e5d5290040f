"""From recorded graphs to one Python function.

`flatten` inlines calls and turns writes into new values, following views with `tensors`. `rewrite`
drops dead steps and fuses others. `layouts` packs weights for decoding. `bundles` sends small sums
together. `placement` divides values between the host and an accelerator. `overlap` chunks the
traffic between processes. `replicas` finds the values that replicas can share. `ownership` decides
what may be overwritten in place. `emit` writes the source.
"""
