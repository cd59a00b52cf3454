"""Input past these limits is refused. All are above full COCO and VQA v2."""

MAX_FILE_BYTES = 1_000_000_000  # an annotation file, unpacked; VQA v2's largest has about 360 MB
MAX_ROWS = 5_000_000
MAX_COLUMNS = 1_000
MAX_TEXT_LENGTH = 10_000  # characters in a caption, question, answer or name
MAX_PIXELS = 200_000_000
MAX_SIDE = 100_000  # pixels
MAX_IMAGE_BYTES = 500_000_000
MAX_REGION_ROW_BYTES = 50_000_000  # of a TSV file of regions; 100 regions of 2,048 take 1.1 MB
MAX_CONCEPTS = 20_000
MAX_ARCHIVE_FILES = 2_000_000
# Compressed data may unpack to this many bytes, or to this many times its size, whichever is more.
ALWAYS_UNPACKED_BYTES, MAX_EXPANSION = 250_000_000, 200
# A sample of several frames. One picture, and any file in an archive, has the limits above.
MAX_VOLUME_BYTES, MAX_VOXELS, MAX_FRAMES, MAX_SAMPLE_FILES = 4_000_000_000, 2_000_000_000, 100_000, 5_000
