"""From data as people save it to microbatches: files, records, documents, tokens, rows."""
