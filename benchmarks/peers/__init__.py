"""The programs that podtune is measured against, each at its best settings."""
