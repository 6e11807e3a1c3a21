"""The commands. A command's module is imported when it is called, and imports what is heavy when it runs."""
