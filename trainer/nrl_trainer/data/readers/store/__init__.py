"""Keeps parsed rows in a file, so that memory stays flat and a later attempt parses nothing.

rows ─► normalizer.py ─► column_stats.py ─► row_store.py ─► a file, which cache.py names and reuses
"""
