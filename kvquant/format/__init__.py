"""What a page and a plan are: formats, records, sizes and limits. Nothing here imports torch."""
