"""Where all state lives: folders and S3 behind one interface, and the commit protocol on top."""

from lessjob.store.base import Entry, Store
from lessjob.store.folder import FolderStore

__all__ = ["Entry", "FolderStore", "Store", "open_store"]


def open_store(location: str) -> Store:
    if location.startswith("s3://"):
        from lessjob.store.s3 import S3Store  # boto3 is slow to import

        return S3Store(location)
    return FolderStore(location)
