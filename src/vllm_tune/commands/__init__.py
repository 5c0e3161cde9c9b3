"""One use case a module. Nothing here prints or exits."""
