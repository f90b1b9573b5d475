"""One reader for tables of SMILES, as people really save them. Start at `reader.open_table`."""
