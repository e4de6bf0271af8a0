"""The IR-to-IR passes. `attncc.passes.pipeline` puts them in order."""
