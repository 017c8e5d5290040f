"""Rotary position embeddings."""

from .rotary_pos_embed import rotary_pos_embed, trig_table_constants, trig_tables
