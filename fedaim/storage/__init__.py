"""What fedaim keeps on disk: atomic writes, format versions, checkpoints and run folders."""
