"""JavaScript and Lua stages."""
