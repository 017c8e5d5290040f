"""Operations beyond those of `popxl.ops`."""
