"""The families of models that can be converted, a file for each and its relatives."""
