"""The library that makes a Python program a runtime."""
