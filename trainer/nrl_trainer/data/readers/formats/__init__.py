"""Reads the rows of one file, as people save it. Its content decides the format, and only prose needs a suffix.

    data_file.py  opens and decompresses ─► detection.py ─┬─ json_rows.py    (json_extent.py)
                                                          ├─ csv_rows.py     (csv_layout.py)
                                                          ├─ text_rows.py
                                                          └─ arrow_rows.py   (parquet_pages.py, ipc_buffers.py)

Every reader streams, and refuses a row past the limits in limits.py before it holds that row in memory.
"""
