"""Where a table's rows come from."""
