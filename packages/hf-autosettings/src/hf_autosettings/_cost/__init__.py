"""The cost model: array arithmetic over columns of layouts."""
