"""The native tap: its sources, and how they are built and loaded."""

from typing import Any

extension: Any = None  # once it has been loaded, and for as long as a recording uses it
