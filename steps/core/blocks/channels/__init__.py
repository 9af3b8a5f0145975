"""The ways besides its output by which a part passes values on: to the loss, to later parts and to later tokens."""
