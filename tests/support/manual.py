"""The pages of the manual, and docs/transcripts.py, which runs their commands."""

import importlib.util
import sys

from support.commands import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
WALKS = [DOCS / "getting-started.md", *sorted((DOCS / "walks").glob("*.md"))]

_spec = importlib.util.spec_from_file_location("transcripts", DOCS / "transcripts.py")
transcripts = sys.modules["transcripts"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(transcripts)
