"""Reports on programs that are compiled for a GPU, with none attached."""
