"""What `import tenuto` gives: loading, models, replies, connecting to a server, and previews."""
