"""Language models of the `transformers` library, as functions that predict and patch."""
