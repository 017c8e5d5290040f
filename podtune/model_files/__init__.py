"""Models as files: finding them, reading them and writing them."""
