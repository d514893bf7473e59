"""The sample files that mlpack wrote."""

from pathlib import Path

ARCHIVES = Path(__file__).parent / "data" / "archives"
# The names of the network files that can be loaded. The other samples must be refused.
NETWORKS = sorted(
    path.name for path in ARCHIVES.glob("v4*") if path.with_suffix(".expected.json").exists()
)
