"""The web UI of `kubectl nrl ui`. Only `server`, `app`, `index_page` and `pages` use Streamlit.

server -> guard -> index_page -> app -> pages/    Streamlit draws the runs.
                              -> form_api         The form runs in the browser, from static/.
pages/ and form_api -> context -> cluster_runs, local_runs, background, verb_process
"""
