"""Code mode: the model writes one program that calls many tools."""
