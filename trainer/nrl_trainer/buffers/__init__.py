"""Stores the scored groups of each step, for another run to learn from.

    ExperienceBuffer (buffer.py: the rules, and retries)
      `- BufferStore (store.py)
           |- FileStore (files.py): a folder, on a volume or in a bucket
           `- SqlStore (sql.py): two tables, in SQLite or on a server (databases.py)

`serialization.py` and `rows.py` define the stored format, which docs/buffers.md describes.
"""
