"""The settings of a model, their checks, and the sizes that follow from them."""
