"""Small generated models, media and servers, for the tests, the tools and `verify`."""
