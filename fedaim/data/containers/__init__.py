"""Where bytes are stored: on disk, in an archive or in a Parquet file. Internal."""
