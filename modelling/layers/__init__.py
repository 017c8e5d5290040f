"""The layers of a decoder. Activations are (tokens, hidden), equal on every shard."""
