"""From users' files to tokens and masks."""

# Each change to the tokens, mask or labels that some file's rows get is a new version of the reader. mends.py
# tells from a store's rows whether it may matter to them. If so, the store reads those inputs again, and
# keeps the features of every row whose tokens and mask come out the same.
READER = 4
