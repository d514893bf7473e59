"""The implementation. Nothing here is public, and nothing here imports a public module."""
