"""A stand-in for gcsfuse on a flat bucket, which refuses to rename a folder with EMFILE.

With this folder on PYTHONPATH, that holds in every Python process.
"""

import errno
import os


def refusing_folders(rename):
    def guarded(source, target, **options):
        if os.path.isdir(source):  # noqa: PTH112 - it may be bytes
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), source)
        return rename(source, target, **options)

    return guarded


if __name__ == "sitecustomize":
    os.rename, os.replace = refusing_folders(os.rename), refusing_folders(os.replace)
