"""Carries a message's tensors as one array.

Flower makes two signed HTTP requests for each array, and aimNet has about a hundred. The bytes of each
tensor are unchanged, so they still have the hash that the audit log gives.
"""

import json

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedaim.federation.protocol import ARRAYS

_BYTES, _INDEX = "packed", "packed-index"


def pack(content: RecordDict) -> RecordDict:
    if not (record := content.array_records.get(ARRAYS)):
        return content
    index = [(name, a.dtype, a.shape, a.stype, len(a.data)) for name, a in record.items()]
    data = b"".join(array.data for array in record.values())
    packed = ArrayRecord({_BYTES: Array("uint8", (len(data),), "bytes", data)})
    return RecordDict({**content, ARRAYS: packed, _INDEX: ConfigRecord({"json": json.dumps(index)})})


def unpack(content: RecordDict) -> RecordDict:
    if _INDEX not in content:
        return content
    data, arrays, start = content.array_records[ARRAYS][_BYTES].data, {}, 0
    for name, dtype, shape, stype, size in json.loads(str(content.config_records[_INDEX]["json"])):
        if size < 0:  # tensors that overlapped could add up to far more than was sent
            raise ValueError("A packed tensor has a negative size.")
        arrays[name], start = Array(dtype, tuple(shape), stype, data[start : start + size]), start + size
    others = {name: record for name, record in content.items() if name != _INDEX}
    return RecordDict({**others, ARRAYS: ArrayRecord(arrays)})
