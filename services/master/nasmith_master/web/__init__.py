"""The web pages, the report and their SVG images. The server renders each page in one request."""
