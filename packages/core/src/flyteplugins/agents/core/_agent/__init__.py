"""The native agent: a small loop on the same run API as the adapters."""
