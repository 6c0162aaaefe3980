"""Bounds on input, far above any real machine, that keep a bad file from costing much time or memory."""

MAX_FILE_BYTES = 64 << 20
MAX_XML_BYTES = 16 << 20
MAX_XML_ELEMENTS = 200_000
MAX_DEPTH = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"

MAX_ID = 2**32 - 2  # Flux keeps ids in 32 bits, and reserves the last
MAX_DEVICE_ID = 65_535  # a core, PU or GPU
MAX_CORES = 8192
MAX_GPUS = 1024
MAX_NICS = 1024
