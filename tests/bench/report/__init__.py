"""`make report`: the whole comparison as one Markdown file, with its JSON and its chart."""
