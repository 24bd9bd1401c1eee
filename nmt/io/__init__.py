"""Reading and writing files: lines, tables, M2, word vectors, tensors, checksums and atomic writes."""
