"""Everything that needs a real GPU. This process imports no torch: each row is a child's work."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/gpu"
SITE, EXTRAS = BUILD / "site", BUILD / "extras"  # the package, and the wheels that this Python lacks
