"""Unpickles the given module and name before the package is imported, and prints the result."""

import pickle
import sys

module_name, name = sys.argv[1:]
print(pickle.loads(f"c{module_name}\n{name}\n.".encode()).__name__)
