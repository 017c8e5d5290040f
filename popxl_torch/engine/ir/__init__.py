"""The recorded program: graphs, element types, variables and buffers."""
