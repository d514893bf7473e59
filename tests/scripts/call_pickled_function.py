"""Loads the pickled function at the given path, and prints its first result on an offset row."""

import pickle
import sys
from pathlib import Path

import numpy as np

normalize = pickle.loads(Path(sys.argv[1]).read_bytes())
print(normalize(1e6 + np.arange(4.0))[0])
