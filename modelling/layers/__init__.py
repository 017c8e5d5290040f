"""The layers around the transformer block, and the parts that it is made of."""
