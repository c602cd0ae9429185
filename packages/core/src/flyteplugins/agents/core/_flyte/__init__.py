"""Everything that touches Flyte's runtime. Only `private` imports from `flyte._*`."""
