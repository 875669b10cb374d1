"""`python -m kubectl_nrl`, which is the same as `kubectl nrl`."""

from kubectl_nrl.main import main

main()
