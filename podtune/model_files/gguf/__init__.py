"""Write a model as a GGUF file, for llama.cpp. Its modules need the `gguf` extra."""
