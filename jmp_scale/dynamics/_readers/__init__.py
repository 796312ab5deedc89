"""Each reader turns one file format into a `Table`, from which the runs are assembled."""
