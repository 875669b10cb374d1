"""The pages of `kubectl nrl ui`. Only `pages`, `app` and `server` use Streamlit."""
