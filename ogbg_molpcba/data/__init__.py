"""From every source of molecules to one in-memory form. Start at `sources.load_dataset`."""
