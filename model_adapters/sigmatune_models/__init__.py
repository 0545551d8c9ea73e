"""The adapters that ship with sigmatune."""
