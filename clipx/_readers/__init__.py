"""Functions that read the records in a state. None of them imports a transformation."""
