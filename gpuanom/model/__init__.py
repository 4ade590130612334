"""The table model: a pipeline of stages from a table's columns to one score per row."""
