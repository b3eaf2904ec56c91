"""Programs built from general blocks of control, with no model or a weak one. docs/program-search.md explains how."""
