"""Fetches models and data sets from the Hugging Face hub, at the commits to which a run is pinned.

models.py, remote_weights.py, and data's hub_rows.py     what to fetch
  └─ client.py                                           pins commits, and retries during an outage
       └─ download_progress.py                           reports the bytes that arrive
errors.py                                                explains a refusal to the user
"""
