# Your own images under data.root: class folders, a CSV of labels, or Parquet files.
name: folder
