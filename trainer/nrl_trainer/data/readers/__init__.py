"""Reads a data set's path into a `Table` of rows. `sources.read` is the way in.

path ─┬─ listing.py, splits.py ─► files ─► formats/ ─┬─► rows ─► store/ ─► Table
      ├─ hub_rows.py ────────────────────────────────┘                        ▲
      └─ generated.py ────────────────────────────────────────────────────────┘
"""
