"""Turns data as people save it into microbatches.

These are the stages, and the words that this package uses for them:

- A *record* is one JSON object, row of a table or text file. Its *location* is its file and line,
  which every message about it names (`files`, `records`, and a `*_files` module for each format).
- A *document* is the text that a record gives the model. It is a series of *segments*, each of
  which is either *learnt*, that is, the loss is on it, or only read (`documents`, `chats`,
  `token_ids`).
- A *chunk* is the tokens of a document, or of a part of a long text. The high bits of each token
  flag whether it is a label and whether it opens a document (`tokenizing`).
- A picture's *placeholder* is its place in a text. It is *expanded* into the tokens that the
  model's processor gives it, and each *image token* among them holds the picture's number in a
  *table* (`placeholders`, `expanding`, `processor`, `picture_table`, `prefetching`).
- A *row* is one sequence of a batch, into which chunks are packed (`packing`).
- A *corpus* is all the rows of a dataset, in a file of the user's cache. It may have several
  *sources*, one for each path (`corpus`, `building`, `cache`).
"""
