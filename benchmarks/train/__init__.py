"""Two short training comparisons, with the hyperparameters of the published runs."""
