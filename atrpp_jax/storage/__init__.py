"""Reading and writing, on a local disk or an object store.

Two kinds of trouble are kept apart. An `OSError` says that the storage failed to answer: the file
may be whole, so nothing is deleted and the command stops. A `DamageError` says that the file was
read, and is not what was written.
"""

from atrpp_jax.storage.files import (
    absolute,
    check_credentials,
    exists,
    for_each,
    is_folder,
    is_remote,
    list_folder,
    publish_folder,
    read_bytes,
    read_folder,
    read_users_text,
    remove_file,
    remove_folder,
    write_bytes,
    write_folder,
    write_text,
)
from atrpp_jax.storage.growing import GrowingFile, read_growing
from atrpp_jax.storage.records import (
    DamageError,
    checksum,
    checksum_of_values,
    fingerprint,
    parse_json,
    parse_record,
    read_arrays,
    read_record,
    to_json,
    write_arrays,
    write_json,
    write_record,
)

__all__ = [
    "DamageError",
    "GrowingFile",
    "absolute",
    "check_credentials",
    "checksum",
    "checksum_of_values",
    "exists",
    "fingerprint",
    "for_each",
    "is_folder",
    "is_remote",
    "list_folder",
    "parse_json",
    "parse_record",
    "publish_folder",
    "read_arrays",
    "read_bytes",
    "read_folder",
    "read_growing",
    "read_record",
    "read_users_text",
    "remove_file",
    "remove_folder",
    "to_json",
    "write_arrays",
    "write_bytes",
    "write_folder",
    "write_json",
    "write_record",
    "write_text",
]
