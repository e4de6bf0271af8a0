"""`attncc.attention` and its relatives."""
