"""A base model as an adapter sees it: its parameters, and the stored tensors that make them."""
