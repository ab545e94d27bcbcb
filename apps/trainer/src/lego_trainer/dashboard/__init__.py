"""The dashboard: static pages over a finite set of JSON resources, so that a server and a copy on disk are alike."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
