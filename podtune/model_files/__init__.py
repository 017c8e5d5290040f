"""Find, read, merge and write the files of models and adapters."""
