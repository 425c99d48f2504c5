"""The stages of `read_series`: from a file to cells, to named columns, to numbers and dates."""
